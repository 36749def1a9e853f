"""The few Einstein sums that DeepGEMM knows."""

from __future__ import annotations

import torch
from torch import Tensor

from .._base.modes import choose
from .._gemm.dense import gemm
from .._gemm.grouped import grouped_gemm
from .._quantize.operand import Operand
from ._arguments import BF16, FP8, Pair, Recipe, operand, product, require_recipe, tensor

# Whether each head's matrix is transposed.
_BY_HEAD = {"bhr,hdr->bhd": False, "bhd,hdr->bhr": True}
_OVER_BATCHES = "bmk,bnk->mn"


def _by_head(a: Pair, b: Pair, d: Tensor, c: Tensor | None, recipe: Recipe = None) -> None:
    if c is not None:
        raise ValueError(f"c is given, but only {_OVER_BATCHES} takes it")
    data, scale = a
    a = data.transpose(0, 1), None if scale is None else tensor("a.scale", scale, 3).transpose(0, 1)
    require_recipe(a, b, recipe)
    counts = torch.full((data.shape[1],), data.shape[0], dtype=torch.int32, device=data.device)
    grouped_gemm(a, b, counts=counts, out=tensor("d", d, 3).transpose(0, 1))


@product
def einsum(
    expr: str, a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, use_cublaslt: bool = False
) -> None:
    """Writes "bhr,hdr->bhd", "bhd,hdr->bhr" or "bmk,bnk->mn" of bf16 tensors to `d`."""
    transposed = bool(choose("expr", expr, {**_BY_HEAD, _OVER_BATCHES: False}))
    left, right = operand("a", a, BF16, 3), operand("b", b, BF16, 3, transposed)
    if expr != _OVER_BATCHES:
        _by_head(left, right, d, c)
        return
    if a.shape[0] != b.shape[0]:
        raise ValueError(f"b has {b.shape[0]} matrices, but a has {a.shape[0]}")
    gemm(a.transpose(0, 1).flatten(1), b.transpose(0, 1).flatten(1), c=c, out=tensor("d", d))


@product
def fp8_einsum(
    expr: str,
    a: Operand,
    b: Operand,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Recipe = (1, 128, 128),
) -> None:
    """Writes "bhr,hdr->bhd" or "bhd,hdr->bhr" of FP8 pairs to `d`."""
    transposed = bool(choose("expr", expr, dict(_BY_HEAD)))
    _by_head(operand("a", a, FP8, 3), operand("b", b, FP8, 3, transposed), d, c, recipe)
