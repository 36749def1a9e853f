"""From plain values back to FP8 codes, for weights that have been FP8 before."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from .._quantize.quantized import Quantized
from .scales import BLOCK_SIZES, BlockSize, block_sides, grid_of

_E4M3 = torch.float8_e4m3fn
# The largest code of a block is one of these, give or take a power of two.
_TOP_CODES = (448, 416, 384, 352, 320, 288, 256, 240)
# A dequantised value and the scale guessed from another were each rounded to bf16 at worst.
_TWO_ROUNDINGS = 1.01 * torch.finfo(torch.bfloat16).eps


def _tiles(matrix: Tensor, block_size: BlockSize) -> Tensor:
    """In fp32, as `[row blocks, rows, column blocks, columns]`, padded with zeros."""
    rows, cols = block_sides(matrix.shape, block_size)
    padded = F.pad(matrix.float(), (0, -matrix.shape[1] % cols, 0, -matrix.shape[0] % rows))
    return padded.reshape(-1, rows, padded.shape[1] // cols, cols)


def _untiled(tiles: Tensor, like: Tensor) -> Tensor:
    return tiles.flatten(2).flatten(0, 1)[: like.shape[0], : like.shape[1]]


def _recovered_matrix(matrix: Tensor, block_size: BlockSize) -> Quantized | None:
    values = _tiles(matrix, block_size)
    largest = values.abs().amax((1, 3), keepdim=True).clamp(min=1e-30)
    room = _TWO_ROUNDINGS * values.abs() + torch.finfo(matrix.dtype).tiny * 2**-10
    codes, found = torch.zeros_like(values), torch.zeros_like(largest, dtype=torch.bool)
    for top in _TOP_CODES:
        scale = largest / top
        tried = (values / scale).to(_E4M3).float()
        codes = torch.where(found, codes, tried)
        found |= ((tried * scale - values).abs() <= room).all(3, keepdim=True).all(1, keepdim=True)
        if found.all():
            # By least squares, which averages the rounding of the values away.
            fitted = (codes * values).sum((1, 3)) / codes.square().sum((1, 3)).clamp(min=1)
            return Quantized(_untiled(codes, matrix).to(_E4M3), fitted.clamp(min=1e-30 / top))
    return None


def recovered(weight: Tensor, block_size: BlockSize) -> Quantized | None:
    """The e4m3 codes and the scales that `weight` was dequantised from, if there are any."""
    matrices = weight.detach().reshape(-1, *weight.shape[-2:])
    grid = grid_of(weight.shape, block_size)
    data = matrices.new_empty(matrices.shape, dtype=_E4M3)
    scale = matrices.new_empty((len(matrices), *grid), dtype=torch.float32)
    for index, matrix in enumerate(matrices):
        parts = _recovered_matrix(matrix, block_size)
        if parts is None:
            return None
        data[index], scale[index] = parts
    return Quantized(data.view(weight.shape), scale.view(*weight.shape[:-2], *grid))


def looks_dequantised(weight: Tensor) -> bool:
    """A quick test of a few rows, in the finest blocks."""
    if weight.is_meta or not weight.numel():
        return False
    rows = weight.detach()[(0,) * (weight.dim() - 2)][:8]
    return recovered(rows, BLOCK_SIZES[-1]) is not None and bool(weight.any())


def _rounded_up(scale: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == torch.float8_e8m0fnu:
        return scale.log2().ceil().exp2()
    return (scale * (1 + torch.finfo(dtype).eps)).to(dtype).float()


def _rounded_fairly(
    values: Tensor, spread: Tensor, dtype: torch.dtype, generator: torch.Generator
) -> Tensor:
    """To a neighbouring code, without bias. The values lie about `spread` from their old codes."""
    form = torch.finfo(dtype)
    octave = torch.frexp(values.abs().clamp(min=form.tiny)).exponent - 1
    step = form.eps * octave.float().exp2()
    steps = values / step
    # From half a step on, the nearest code has no bias either, and half the variance.
    chance = torch.rand(values.shape, generator=generator, device=values.device)
    threshold = torch.where(spread < step / 2, chance, 0.5)
    rounded = steps.floor() + (threshold < steps - steps.floor())
    return (rounded * step).clamp(form.min, form.max)


def changed_by(weight: Quantized, change: Tensor, block_size: BlockSize) -> Quantized:
    """`weight + change`, in the same form, and the same bits on every call.

    A fine-tune moves a weight by far less than the step between two codes. Rounding to the nearest
    would give the old code back and lose it, so such changes are rounded at random.
    """
    data, scale = (part.clone(memory_format=torch.contiguous_format) for part in weight)
    generator = torch.Generator(data.device).manual_seed(0)
    matrices = (tensor.reshape(-1, *tensor.shape[-2:]) for tensor in (data, scale, change))
    largest_code = torch.finfo(data.dtype).max
    for codes, scales, delta in zip(*matrices):
        old = scales.float()[:, None, :, None]
        tiles, deltas = _tiles(codes, block_size), _tiles(delta, block_size)
        needed = (tiles * old + deltas).abs().amax((1, 3), keepdim=True) / largest_code
        new = torch.where(needed > old * (1 + 1e-6), _rounded_up(needed, scale.dtype), old)
        wanted = (tiles * (old / new) + deltas / new).nan_to_num()  # a scale may be zero
        spread = deltas.square().mean((1, 3), keepdim=True).sqrt() / new
        codes.copy_(_untiled(_rounded_fairly(wanted, spread, data.dtype, generator), codes))
        scales.copy_(new[:, 0, :, 0])
    return Quantized(data, scale)
