"""Dense products. In a layout such as "nt", "t" for `b` means `[N, K]`, and for `a` `[K, M]`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._base.modes import require_count
from .._gemm.dense import gemm
from .._quantize.operand import Operand
from .._quantize.packed import require_tensor
from ._arguments import BF16, FP8, PLAIN, Pair, Recipe, named, operand, product, tensor
from ._operands import blocks_of, checked_scale, scaled_operands

Product = Callable[..., None]


def _operands(
    layout: str, a: Operand, b: Operand, dtypes: Sequence[torch.dtype]
) -> tuple[Pair, Pair]:
    return operand("a", a, dtypes, 2, layout[0] == "t"), operand(
        "b", b, dtypes, 2, layout[1] == "n"
    )


def _fp8(layout: str) -> Product:
    def multiply(
        a: Operand,
        b: Operand,
        d: Tensor,
        c: Tensor | None = None,
        recipe: Recipe = None,
        recipe_a: Recipe = None,
        recipe_b: Recipe = None,
        compiled_dims: str = "",
        disable_ue8m0_cast: bool = False,
    ) -> None:
        """Writes the product of the FP8 or FP4 pairs `a` and `b`, plus `c`, to `d`."""
        left, right = scaled_operands(a, b, blocks_of(recipe, recipe_a, recipe_b), layout=layout)
        gemm(left, right, c=c, out=tensor("d", d))

    return named("fp8_fp4_gemm_" + layout, multiply)


def _bf16(layout: str) -> Product:
    def multiply(
        a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, compiled_dims: str = ""
    ) -> None:
        """Writes the product of the bf16 matrices `a` and `b`, plus `c`, to `d`."""
        gemm(*_operands(layout, a, b, BF16), c=c, out=tensor("d", d))

    return named("bf16_gemm_" + layout, multiply)


def _cublaslt(layout: str) -> Product:
    def multiply(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None) -> None:
        """Writes the product of the unscaled matrices `a` and `b`, plus `c`, to `d`."""
        gemm(*_operands(layout, a, b, PLAIN + FP8), c=c, out=tensor("d", d))

    return named("cublaslt_gemm_" + layout, multiply)


@product
def fp8_gemm_nt_skip_head_mid(
    a: Operand,
    b: Operand,
    d: Tensor,
    head_splits: Sequence[int],
    recipe: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """Like `fp8_gemm_nt`, where each head of `d` has `(left, mid, right)` columns.

    `b` has no rows for those in the middle, and they are left untouched.
    """
    if len(head_splits) != 3:
        raise ValueError(f"head_splits is {head_splits}, but must be (left, mid, right)")
    for size in head_splits:
        require_count("a size in head_splits", size, least=0)
    left, mid, right = head_splits
    (x, x_scale), (w, w_scale) = _operands("nt", a, b, FP8)
    if left + right == 0 or w.shape[0] % (left + right):
        raise ValueError(
            f"head_splits is {head_splits}, but left + right must divide the {w.shape[0]} rows of b"
        )
    heads, width = w.shape[0] // (left + right), left + mid + right
    require_tensor("d", d, PLAIN)
    if d.shape != (x.shape[0], heads * width) or d.device != x.device:
        raise ValueError(
            f"d is {list(d.shape)} on {d.device}, but must be {[x.shape[0], heads * width]} "
            f"on {x.device}"
        )
    a_block, b_block = blocks_of(recipe)
    x_scale = checked_scale("a", x.shape, x_scale, a_block)
    w_scale = checked_scale("b", w.shape, w_scale, b_block)
    sums = gemm((x, x_scale), (w, w_scale), out_dtype=d.dtype).unflatten(1, (heads, left + right))
    by_head = d.unflatten(1, (heads, width))
    by_head[..., :left] = sums[..., :left]
    by_head[..., left + mid :] = sums[..., left:]


_LAYOUTS = ("nt", "nn", "tn", "tt")
fp8_fp4_gemm_nt, fp8_fp4_gemm_nn, fp8_fp4_gemm_tn, fp8_fp4_gemm_tt = map(_fp8, _LAYOUTS)
bf16_gemm_nt, bf16_gemm_nn, bf16_gemm_tn, bf16_gemm_tt = map(_bf16, _LAYOUTS)
cublaslt_gemm_nt, cublaslt_gemm_nn, cublaslt_gemm_tn, cublaslt_gemm_tt = map(_cublaslt, _LAYOUTS)

fp8_gemm_nt, fp8_gemm_nn = fp8_fp4_gemm_nt, fp8_fp4_gemm_nn
fp8_gemm_tn, fp8_gemm_tt = fp8_fp4_gemm_tn, fp8_fp4_gemm_tt
