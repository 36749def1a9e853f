"""The two scaled operands of a product, which may be FP4 and may have packed scales."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Union

import torch
from torch import Tensor

from .._quantize.packed import Packed
from .._quantize.quantized import dequantize
from ._arguments import FP8, Pair, Recipe, operand, require_block, require_two_sizes
from ._exponents import unpacked

Scaled = Union[Pair, Packed]

FP4 = torch.int8  # two e2m1 values in each byte
_USUAL_PACKED_BLOCK = (1, 128)


def blocks_of(recipe: Recipe, recipe_a: Recipe = None, recipe_b: Recipe = None) -> Sequence[Recipe]:
    if recipe is None:
        return recipe_a, recipe_b
    if recipe_a is not None or recipe_b is not None or len(recipe) != 3:
        raise ValueError(
            f"recipe is {recipe}, but must be three sizes, or None beside recipe_a and recipe_b"
        )
    return (recipe[0], recipe[2]), (recipe[1], recipe[2])


def checked_scale(
    name: str, shape: Sequence[int], scale: Tensor | None, block: Recipe
) -> Tensor | None:
    """A plain scale's shape tells its block, so a recipe only has to agree with it."""
    if scale is None:
        return None
    if scale.dtype == torch.int32:
        block = _USUAL_PACKED_BLOCK if block is None else block
        require_two_sizes(name + ".scale", block)
        return unpacked(name + ".scale", shape, scale, block)
    if block is not None:
        require_block(name + ".scale", shape, scale, block)
    return scale


def _scaled(name: str, given: object, rank: int, transposed: bool, block: Recipe) -> Scaled:
    data, scale = operand(name, given, (*FP8, FP4), rank, transposed)
    if data.dtype != FP4:
        return data, checked_scale(name, data.shape, scale, block)
    # As in DeepGEMM, values share bytes along the contiguous axis.
    axis = -2 if data.stride(-1) != 1 and data.stride(-2) == 1 else -1
    shape = list(data.shape)
    shape[axis] *= 2
    scale = checked_scale(name, shape, scale, block)
    return Packed(data.view(torch.uint8), "mxfp4", scale, axis=axis)


def scaled_operands(
    a: object,
    b: object,
    blocks: Sequence[Recipe],
    ranks: tuple[int, int] = (2, 2),
    layout: str = "nt",
) -> tuple[Pair, Scaled]:
    """With K last. If either is FP4, `a` becomes bf16, and `b` packed weights.

    bf16 holds `a` exactly if its scales are powers of two. `compute_dtype` would round it to FP8 a
    second time, with one scale for each row.
    """
    left = _scaled("a", a, ranks[0], layout[0] == "t", blocks[0])
    right = _scaled("b", b, ranks[1], layout[1] == "n", blocks[1])
    if not isinstance(right, Packed):
        if not isinstance(left, Packed):
            return left, right
        if right[0].dtype != torch.float8_e4m3fn:
            raise TypeError(f"b has dtype {right[0].dtype}, but beside FP4 it must be e4m3 or FP4")
        right = Packed(right[0], "e4m3", right[1])
    return (dequantize(left), None), right
