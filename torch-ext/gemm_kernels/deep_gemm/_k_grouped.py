"""Products whose groups lie along K."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.calls import call_into
from .._base.errors import UnsupportedError
from .._base.modes import require_count
from .._gemm.dense import gemm
from .._gemm.products import K_GROUPED_GEMM_IN_SERIES
from .._quantize.operand import Operand
from ._arguments import BF16, FP8, PLAIN, Pair, operand, product, require_block, tensor
from ._exponents import PER_WORD, bytes_of, powers_of
from ._k_spans import multiply_spans
from ._spans import indices, psum_spans
from .utils.layout import get_mk_alignment_for_contiguous_layout
from .utils.math import ceil_div

Sizes = Sequence[int]

_BLOCK = 128


def _require_results(d: Tensor, c: Tensor | None, recipe: Sizes) -> None:
    tensor("d", d, 3)
    if c is not None and tensor("c", c).shape != d.shape:
        raise ValueError(f"c has shape {list(c.shape)}, but must be like d, {list(d.shape)}")
    if len(recipe) != 3 or min(recipe) < 1:
        raise ValueError(f"recipe is {recipe}, but must be three sizes, such as (1, 1, 128)")


def _require_sizes(ks: Sizes | None, d: Tensor) -> Sizes:
    if ks is None:
        raise UnsupportedError("ks is None, but without use_psum_layout it must list the sizes")
    if not isinstance(ks, (list, tuple)):
        raise TypeError(f"ks has type {type(ks).__name__}, but must be a list of ints")
    if len(ks) != d.shape[0]:
        raise ValueError(f"ks has {len(ks)} sizes, but d has {d.shape[0]} matrices")
    for k in ks:
        require_count("a size in ks", k, least=0)
    return ks


def _with_plain_scale(name: str, given: Pair, ks: Sizes, block: int) -> Pair:
    """Among packed scales, each group starts a word."""
    data, words = given
    if words is None or words.dtype != torch.int32:
        return given
    counts = [ceil_div(k, block) for k in ks]
    held = [ceil_div(count, PER_WORD) for count in counts]
    if tensor(name + ".scale", words, 2).shape[1] < sum(held):
        raise ValueError(
            f"{name}.scale has {words.shape[1]} words along K, but ks needs {sum(held)}"
        )
    parts = bytes_of(words[:, : sum(held)]).split([PER_WORD * count for count in held], dim=1)
    return data, powers_of(torch.cat([part[:, :n] for part, n in zip(parts, counts)], dim=1))


def _scales(
    name: str, scale: Tensor | None, rows: int, ks: Sizes, block: Sizes
) -> Sequence[Tensor | None]:
    if scale is None:
        return [None] * len(ks)
    blocks = [ceil_div(k, block[1]) for k in ks]
    require_block(name + ".scale", (rows, block[1] * sum(blocks)), scale, block)
    return scale.split(blocks, dim=1)


def _side_by_side(name: str, given: Pair, rows: int, ks: Sizes, block: Sizes) -> list[Pair]:
    data, scale = given
    if data.shape != (rows, sum(ks)):
        raise ValueError(
            f"{name} has shape {list(data.mT.shape)}, but ks and d need {[sum(ks), rows]}"
        )
    return list(zip(data.split(list(ks), dim=1), _scales(name, scale, rows, ks, block)))


def _one_after_another(name: str, given: Pair, rows: int, ks: Sizes, block: Sizes) -> list[Pair]:
    data, scale = given
    if data.numel() != rows * sum(ks):
        raise ValueError(f"{name} has {data.numel()} elements, but ks and d need {rows * sum(ks)}")
    parts = data.flatten().split([rows * k for k in ks])
    matrices = [part.view(rows, k) for part, k in zip(parts, ks)]
    return list(zip(matrices, _scales(name, scale, rows, ks, block)))


def _is_series(a: Pair, b: Pair, d: Tensor, ks: Sizes, recipe: Sizes) -> bool:
    """Whether the native call takes all groups at once, with the same meaning."""
    fits = [
        data.is_contiguous() and data.numel() == rows * sum(ks) > 0
        for (data, _), rows in zip((a, b), d.shape[1:])
    ]
    whole_blocks = recipe[2] == _BLOCK and all(k % _BLOCK == 0 for k in ks)
    return all(fits) and whole_blocks and d.dtype in PLAIN


def _as_one_matrix(name: str, given: Pair, rows: int, ks: Sizes, block: Sizes) -> Pair:
    data, scale = given
    if scale is not None:
        require_block(name + ".scale", (rows, sum(ks)), scale, block)
    return data.view(rows, sum(ks)), scale


def _multiply(
    layout: str,
    a: Pair,
    b: Pair,
    d: Tensor,
    ks: Sizes | None,
    c: Tensor | None,
    recipe: Sizes = (1, 1, 128),
) -> None:
    _require_results(d, c, recipe)
    ks = _require_sizes(ks, d)
    if not ks:
        return
    a, b = _with_plain_scale("a", a, ks, recipe[2]), _with_plain_scale("b", b, ks, recipe[2])
    if layout == "nt" and _is_series(a, b, d, ks, recipe) and (c is None or c.dtype in PLAIN):
        a = _as_one_matrix("a", a, d.shape[1], ks, (recipe[0], _BLOCK))
        b = _as_one_matrix("b", b, d.shape[2], ks, (recipe[1], _BLOCK))
        call_into(K_GROUPED_GEMM_IN_SERIES, d, None, (*a, *b, 0, list(ks), c))
        return
    take_apart = _one_after_another if layout == "nt" else _side_by_side
    lefts = take_apart("a", a, d.shape[1], ks, (recipe[0], recipe[2]))
    rights = take_apart("b", b, d.shape[2], ks, (recipe[1], recipe[2]))
    for group, (left, right) in enumerate(zip(lefts, rights)):
        if ks[group] > 0 or c is not d:
            gemm(left, right, c=None if c is None else c[group], out=d[group])


def _multiply_psum(
    a: Pair, b: Pair, d: Tensor, ends: Any, c: Tensor | None, recipe: Sizes = (1, 1, 128)
) -> None:
    _require_results(d, c, recipe)
    ends = indices("grouped_layout", ends, d.shape[0], a[0])
    if d.shape[0] > 0:
        spans = psum_spans(ends, get_mk_alignment_for_contiguous_layout(), a[0].shape[1])
        multiply_spans(a, b, d, spans, c, recipe)


@product
def k_grouped_fp8_gemm_nt_contiguous(
    a: Operand,
    b: Operand,
    d: Tensor,
    ks: Sizes | None,
    grouped_layout: Tensor | None,
    c: Tensor | None = None,
    recipe: Sizes = (1, 1, 128),
    compiled_dims: str = "mn",
    use_psum_layout: bool = False,
) -> None:
    """`d[g] = a_g @ b_g.T + c[g]`. `a` is flat, and holds the `[M, ks[g]]` matrices in turn."""
    if use_psum_layout:
        raise UnsupportedError('use_psum_layout is set, but as in DeepGEMM only "tn" takes it')
    _multiply("nt", operand("a", a, FP8, None), operand("b", b, FP8, None), d, ks, c, recipe)


@product
def k_grouped_fp8_gemm_tn_contiguous(
    a: Operand,
    b: Operand,
    d: Tensor,
    ks: Sizes | None,
    grouped_layout: Tensor | None,
    c: Tensor | None = None,
    recipe: Sizes = (1, 1, 128),
    compiled_dims: str = "mn",
    use_psum_layout: bool = False,
) -> None:
    """`d[g] = a_g.T @ b_g + c[g]`, where `a_g` and `b_g` are the next `ks[g]` rows of each.

    With `use_psum_layout`, `grouped_layout` holds the row at which each group ends, and `ks` is not
    read. The next group starts at a multiple of the alignment.
    """
    left, right = operand("a", a, FP8, 2, True), operand("b", b, FP8, 2, True)
    if use_psum_layout:
        _multiply_psum(left, right, d, grouped_layout, c, recipe)
    else:
        _multiply("tn", left, right, d, ks, c, recipe)


@product
def k_grouped_bf16_gemm_tn_contiguous(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    ks: Sizes | None,
    grouped_layout: Tensor | None,
    c: Tensor | None = None,
    compiled_dims: str = "mn",
    use_psum_layout: bool = False,
) -> None:
    """Like `k_grouped_fp8_gemm_tn_contiguous`, for bf16."""
    left, right = operand("a", a, BF16, 2, True), operand("b", b, BF16, 2, True)
    if use_psum_layout:
        _multiply_psum(left, right, d, grouped_layout, c)
    else:
        _multiply("tn", left, right, d, ks, c)
