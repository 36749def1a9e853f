"""How FP8 checkpoints store scales, and what the products need in their place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Optional

import torch
from torch import Tensor, is_grad_enabled

from .._quantize.operand import Operand
from .._quantize.quantized import BLOCK_SIDES, block_count

# A checkpoint's `weight_block_size`: rows and columns, or None for one scale per matrix.
BlockSize = Optional[Sequence[int]]

# From coarse to fine.
BLOCK_SIZES = sorted(
    ((rows, cols) for rows in BLOCK_SIDES for cols in BLOCK_SIDES[1:]),
    key=lambda block: (-block[0] * block[1], -block[1]),
)


def checked_block(block_size: Any, others: str = "None") -> tuple[int, int] | None:
    if block_size is None:
        return None
    if isinstance(block_size, (tuple, list)) and tuple(block_size) in BLOCK_SIZES:
        return int(block_size[0]), int(block_size[1])
    raise ValueError(
        f"block_size is {block_size!r}, but must be {others} or a pair of 1, 32, 64 or 128 rows "
        "and 32, 64 or 128 columns"
    )


def block_sides(shape: Sequence[int], block_size: BlockSize) -> tuple[int, int]:
    rows, cols = block_size or shape[-2:]
    return max(rows, 1), max(cols, 1)


def grid_of(shape: Sequence[int], block_size: BlockSize) -> tuple[int, int]:
    """The number of blocks along each of the last two axes."""
    if block_size is None:
        return 1, 1
    return block_count(shape[-2], block_size[0]), block_count(shape[-1], block_size[1])


def regridded(scale: Tensor, shape: Sequence[int], old: BlockSize, new: BlockSize) -> Tensor:
    """For each new block, the scale of the old one in which it starts."""
    bits = scale.view(torch.uint8) if scale.element_size() == 1 else scale
    sides = zip((-2, -1), block_sides(shape, old), block_sides(shape, new))
    for axis, old_side, new_side in sides:
        starts = torch.arange(0, shape[axis], new_side, device=scale.device)
        bits = bits.index_select(axis, starts // old_side)
    return bits.view(scale.dtype)


def coarsened(scale: Tensor, shape: Sequence[int], old: BlockSize, new: BlockSize) -> Tensor | None:
    """The scales of larger blocks, or None if those would stand for other values."""
    if scale.shape[-2:] != grid_of(shape, old):
        return None
    coarse = regridded(scale, shape, old, new)
    return (
        coarse if torch.equal(regridded(coarse, shape, new, old).float(), scale.float()) else None
    )


def stored_weight(data: Tensor, scale: Tensor, block_size: BlockSize) -> tuple[Tensor, Tensor]:
    """A frozen operand. transformers marks FP8 parameters as trainable, but never trains them."""
    # The products read the block off the scale's shape, and could take another block for this one.
    if block_size is not None and not (block_size[0] == block_size[1] == 128):
        for side, size in zip(block_size, data.shape[-2:]):
            if side not in BLOCK_SIDES and side < size:
                raise ValueError(
                    f"block_size is {tuple(block_size)}, but each side must be 1, 32, 64, 128 "
                    "or the whole axis"
                )
    if scale.dtype is torch.uint8:
        scale = scale.view(torch.float8_e8m0fnu)
    if is_grad_enabled():
        # DDP rewrites buffers before each forward pass, which autograd must not take for a change.
        return data.detach() if data.requires_grad else data, scale.data
    return data, scale


def has_scaled_halves(data: Tensor, scale: Tensor, block_size: BlockSize) -> bool:
    """Whether the blocks of a stack start anew at the middle row, as gate and up rows may.

    Where the scale's shape allows both, they run across all rows, as transformers has it.
    """
    if scale.dim() != 3 or data.dim() != 3 or data.shape[1] % 2:
        return False
    rows, count = data.shape[1], scale.shape[1]
    if block_size is None:
        return count == 2
    side = block_size[0]
    return count != block_count(rows, side) and count == 2 * block_count(rows // 2, side)


def scale_for_each_row(scale: Tensor, rows: int, block_size: BlockSize) -> Tensor:
    """Repeats scales `[..., row blocks, k]`, for blocks that no product could otherwise follow."""
    side = rows if block_size is None else min(block_size[0], rows)
    return scale.float().repeat_interleave(side, -2)[..., :rows, :]


def stored_gate_up(data: Tensor, scale: Tensor, block_size: BlockSize) -> Operand:
    """`gate_up` as `moe` takes it."""
    data, scale = stored_weight(data, scale, block_size)
    if has_scaled_halves(data, scale, block_size):
        scale = scale.unflatten(1, (2, -1))
    return data, scale
