"""Contractions with named axes: views of the operands and of their scales, and one product."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._base import modes
from .._base.calls import call
from .._quantize.operand import Operand, split
from .._quantize.packed import require_tensor, with_unit_axes
from .._quantize.quantized import block_count, quantize
from .pattern import Axes, Side, read_pattern
from .products import BATCHED_GEMM, ROWS_FIRST

_BLOCKS = (128, 64, 32)
_WHOLE = 0  # as a block: one scale for all of an axis


def _merged(tensor: Tensor, side: Side) -> Tensor:
    """As [batch, rows, K]: a view wherever the strides allow one."""
    _, batch, rows, depth = side
    permuted = tensor.permute(batch + rows + depth)
    if len(batch) == len(rows) == len(depth) == 1:
        return permuted
    shape = tensor.shape
    return permuted.reshape([_size(shape, axes) for axes in (batch, rows, depth)])


def _size(shape: Sequence[int], axes: Axes) -> int:
    return math.prod([shape[axis] for axis in axes])


def _blocks_of(name: str, shape: Sequence[int], counts: Sequence[int]) -> list[int]:
    """How many elements one scale covers along each axis."""
    blocks = []
    for axis, (size, count) in enumerate(zip(shape, counts)):
        is_leading = axis < len(shape) - 2
        if count == 1 and (size == 1 or not is_leading):
            blocks.append(_WHOLE)
        elif count == size:
            blocks.append(1)
        elif not is_leading:
            blocks += [block for block in _BLOCKS if block_count(size, block) == count]
    if not len(blocks) == len(shape) == len(counts):
        raise ValueError(
            f"{name}.scale has shape {list(counts)}, which does not fit data of shape "
            f"{list(shape)}. Unless it is a single element, it needs the data's leading sizes, and "
            "along the last two axes a scale for each 1, 32, 64 or 128 elements, or for all"
        )
    return blocks


def _merged_block(shape: Sequence[int], blocks: list[int], axes: Axes) -> int:
    """The largest block along the merger of `axes` that never spans two scales."""
    run = 1
    for place in reversed(range(len(axes))):
        size, block = shape[axes[place]], blocks[axes[place]]
        if block != _WHOLE:
            is_outermost = _size(shape, axes[:place]) == 1  # so that a last block may be partial
            for merged in _BLOCKS:
                if run * block % merged == 0 and (is_outermost or run * size % merged == 0):
                    return merged
            return 1
        run *= size
    return _WHOLE


def _repeated(scale: Tensor, axis: int, times: int, count: int) -> Tensor:
    """Each entry along `axis` `times` over, up to `count` in all."""
    if times == 1:
        return scale
    sizes = [-1] * scale.dim()
    sizes.insert(axis + 1, times)
    return scale.unsqueeze(axis + 1).expand(sizes).flatten(axis, axis + 1).narrow(axis, 0, count)


def _reblocked(
    scale: Tensor, shape: Sequence[int], blocks: list[int], axes: Axes, merged: int
) -> Tensor:
    """Repeats scales until merging `axes` leaves one for each `merged` elements."""
    run, found = 1, False
    for axis in reversed(axes):
        size, block = shape[axis], blocks[axis]
        if found:
            scale = _repeated(scale, axis, block or size, size)
        elif block != _WHOLE:
            count = block_count(run * size, merged)
            scale, found = _repeated(scale, axis, run * block // merged, count), True
        else:
            run *= size
    return scale


class _Factor:
    """One operand, with its axes and the blocks of its scales."""

    def __init__(self, name: str, data: Tensor, scale: Tensor | None, side: Side) -> None:
        self.name, self.data, self.side = name, data, side
        self.scale = scale if data.numel() > 0 or data.element_size() > 1 else None
        self.blocks = None  # unless the scale changes along some axis
        if self.scale is not None and self.scale.numel() != 1 and data.numel() > 0:
            self.blocks = _blocks_of(name, data.shape, self.scale.shape)

    def block_along(self, axes: Axes) -> int:
        return _WHOLE if self.blocks is None else _merged_block(self.data.shape, self.blocks, axes)

    def is_cut(self) -> bool:
        """Tensor cores add up 32 products before they can apply a scale."""
        return self.blocks is not None and self.block_along(self.side.depth) == 1

    def merged(self) -> tuple[Tensor, Tensor | None]:
        data, scale, (_, batch, rows, depth) = _merged(self.data, self.side), self.scale, self.side
        if scale is None or self.blocks is None:
            return data, scale
        for axes, block in (
            (batch, 1),
            (rows, self.block_along(rows)),
            (depth, self.block_along(depth)),
        ):
            scale = _reblocked(scale, self.data.shape, self.blocks, axes, block)
        scale = _merged(scale, self.side)
        return data, scale if scale.shape[0] == data.shape[0] else scale.expand(
            data.shape[0], -1, -1
        )

    def quantized_for(self, other: _Factor) -> tuple[Tensor, Tensor]:
        block = other.block_along(other.side.depth) or None
        return quantize(_merged(self.data, self.side), other.data.dtype, block=(1, block))


def _parts(name: str, operand: Any) -> tuple[Tensor, Tensor | None]:
    data, scale = split(name, operand)
    if not isinstance(data, Tensor):
        hint = "; the pattern comes last" if isinstance(data, str) else ""
        raise TypeError(f"{name} has type {type(data).__name__}, but must be a tensor{hint}")
    if scale is not None:
        require_tensor(f"{name}.scale", scale)
    return data, with_unit_axes(scale, data.shape)


def _require_equal_sizes(a: _Factor, b: _Factor) -> None:
    for ours, theirs in zip(a.side.batch + a.side.depth, b.side.batch + b.side.depth):
        if a.data.shape[ours] != b.data.shape[theirs]:
            raise ValueError(
                f"axis {a.side.names[ours]!r} has size {a.data.shape[ours]} in a and "
                f"{b.data.shape[theirs]} in b, but must have one size"
            )


def _keep_blocks_whole(a: _Factor, b: _Factor) -> None:
    """Where b's order of the summed axes would cut a block, a's order may not."""
    cut = a if a.is_cut() else b if b.is_cut() else None
    if cut is None:
        return
    names = " ".join([cut.side.names[axis] for axis in cut.side.depth])
    pairs = sorted(zip(a.side.depth, b.side.depth))
    for which, factor in enumerate((a, b)):
        factor.side = Side(*factor.side[:3], tuple([pair[which] for pair in pairs]))
    if a.is_cut() or b.is_cut():
        assert cut.scale is not None
        raise ValueError(
            f"summing over {names!r} would cut across the scale blocks of {cut.name}, whose data "
            f"is {list(cut.data.shape)} and whose scale is {list(cut.scale.shape)}: a scale must "
            "cover whole runs of 32 summed elements, or all of them. Quantise with blocks along "
            "those axes, or dequantise"
        )


def _is_to_quantize(factor: _Factor, other: _Factor) -> bool:
    is_plain = factor.data.dtype in modes.PLAIN_TYPES and factor.scale is None
    return is_plain and other.data.dtype in modes.FP8_TYPES


def einsum(
    a: Operand,
    b: Operand,
    pattern: str,
    *,
    out_dtype: torch.dtype | None = None,
    batch_invariant: bool = False,
) -> Tensor:
    """Contracts two operands by named axes, as in "batch head k, head n k -> batch head n".

    This is one dense or batched product, with `b` in the place of the weights. A plain operand that
    meets an FP8 one is quantised first, as by `linear`, and gives the result its type.
    """
    left, right = _parts("a", a), _parts("b", b)
    a_side, b_side, order, rows_first = read_pattern(pattern, left[0].dim(), right[0].dim())
    first, second = _Factor("a", *left, a_side), _Factor("b", *right, b_side)
    _require_equal_sizes(first, second)
    _keep_blocks_whole(first, second)

    operands: list[Tensor | None] = []
    for factor, other in ((first, second), (second, first)):
        if _is_to_quantize(factor, other):
            operands.extend(factor.quantized_for(other))
            out_dtype = factor.data.dtype if out_dtype is None else out_dtype
        else:
            operands.extend(factor.merged())
    mode = modes.product_mode(None, out_dtype, batch_invariant)
    result: Tensor = call(BATCHED_GEMM, (*operands, mode + ROWS_FIRST if rows_first else mode))

    if not len(a_side.batch) == len(a_side.rows) == len(b_side.rows) == 1:
        sizes = [first.data.shape[axis] for axis in a_side.batch + a_side.rows]
        result = result.view(sizes + [second.data.shape[axis] for axis in b_side.rows])
    return result.permute(order)
