"""How `convert_model` rounds each format: as the library does in whose layout it is saved."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .._base import modes
from .._quantize import rounding
from .._quantize.four_bit import packed_by
from .._quantize.packed import Packed
from .._quantize.quantized import Quantized, quantize
from . import becoming, matrices
from .scales import BlockSize, checked_block

# What each format needs a row's length to be a multiple of.
_MULTIPLES = {"fp8": 1, "int8": 1, "int4": 32, "nf4": 32, "mxfp4": 32, "nvfp4": 16}
_INT4_GROUPS = (128, 64, 32)
_NF4_BLOCK = 64
_NVFP4_RANGE = 6 * 448
# Engines run these as one product, which has one global scale.
_RUN_AS_ONE = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
)
USUAL_BLOCK = (128, 128)


def _symmetric(most: float, dtype: torch.dtype, groups: Tensor, _: Any) -> rounding.Rounded:
    """The scale has the model's type, to which readers would cast it."""
    amax = groups.abs().amax(-1, True)
    form = torch.finfo(dtype)
    scale = (amax / torch.full_like(amax, most)).clamp(min=form.tiny * form.eps).to(dtype)
    scale = scale.clamp(min=2.0**-120) if dtype != torch.float16 else scale
    elements = groups / scale
    if most == 448:
        return rounding.Rounded(elements.clamp(-most, most).to(torch.float8_e4m3fn), scale)
    return rounding.Rounded(elements.round(), scale)


def _mxfp4(groups: Tensor, levels: rounding.Levels) -> rounding.Rounded:
    """A group that would be clipped by more than a seventh takes the next power of two."""
    return rounding.to_mxfp4(groups, levels, headroom=0.25)


def _nf4(weight: Tensor) -> Packed:
    """bitsandbytes' blocks run on from one row into the next."""
    count, rows, depth = weight.shape
    if depth % _NF4_BLOCK == 0:
        return packed_by(weight, "nf4", _NF4_BLOCK, rounding.to_levels)
    pairs = packed_by(weight.reshape(count, -1, 2 * depth), "nf4", _NF4_BLOCK, rounding.to_levels)
    pairs = matrices.mapped(pairs, lambda scale: scale.repeat_interleave(2, -1), "scale")
    return matrices.mapped(pairs, lambda part: part.view(count, rows, -1), "data", "scale")


def largest_magnitudes(weight: Tensor) -> Tensor:
    """Of each matrix, as `[P, 1, 1]`, with no copy of it."""
    high, low = weight.amax((-2, -1), True), weight.amin((-2, -1), True)
    return torch.maximum(high, -low).float().nan_to_num(1, 1).reshape(-1, 1, 1)


@dataclass(frozen=True)
class Recipe:
    format: str
    block_size: Any = None
    group_size: int | None = None

    @property
    def is_block_fp8(self) -> bool:
        return self.format == "fp8" and self.block_size != (1, None)

    def obstacle(self, module: Any) -> str | None:
        multiple = self.group_size or _MULTIPLES[self.format]
        for weight in becoming.plain_matrices(module).values():
            rows, depth = weight.shape[-2:]
            if depth % multiple or (self.format == "nf4" and rows * depth % _NF4_BLOCK):
                return f"rows of {depth} are not whole groups of {self.format}"
            if not weight.numel() and not self.is_block_fp8:
                return "its weight is empty"
        return None

    def fitted_to(self, modules: Iterable[Any]) -> Recipe:
        """One size of group for the whole model, which more readers can follow."""
        if self.format != "int4" or self.group_size:
            return self
        depths = {w.shape[-1] for m in modules for w in becoming.plain_matrices(m).values()}
        size = next(size for size in _INT4_GROUPS if all(depth % size == 0 for depth in depths))
        return replace(self, group_size=size)

    def sharing_a_scale(self, name: str, names: Iterable[str]) -> list[str]:
        """Of the named modules, those whose largest magnitude this one's rounding needs."""
        parent, dot, last = name.rpartition(".")
        groups = [group for group in _RUN_AS_ONE if last in group and self.format == "nvfp4"]
        return [parent + dot + each for g in groups for each in g if parent + dot + each in names]

    def _rule(self, weight: Tensor, largest: Tensor | None) -> Callable[[Tensor], Packed]:
        if self.format == "nf4":
            return _nf4
        if self.format == "mxfp4":
            return lambda part: packed_by(part, "mxfp4", 32, _mxfp4)
        if self.format == "nvfp4":
            amax = largest_magnitudes(weight) if largest is None else largest
            # The checkpoint holds the reciprocal, and this one comes back from it unchanged.
            factor = (_NVFP4_RANGE / amax.clamp(min=1e-30)).reciprocal()
            return lambda part: packed_by(
                part, "nvfp4", 16, rounding.to_nvfp4, factor.to(part.device)
            )
        format, most = {"fp8": ("e4m3", 448), "int8": ("int8", 127.5), "int4": ("int4", 7.5)}[
            self.format
        ]
        rule = functools.partial(_symmetric, most, weight.dtype)
        return lambda part: packed_by(part, format, self.group_size or -1, rule)

    def rounded(self, weight: Tensor, device: Any, largest: Tensor | None = None) -> Any:
        """On `device`. `largest` stands for the weight's own largest magnitude."""
        if self.is_block_fp8:
            data, scale = quantize(weight.to(device), block=self.block_size or (None, None))
            return Quantized(data, scale.clone(memory_format=torch.contiguous_format))
        rule, stack = self._rule(weight, largest), weight.reshape(-1, *weight.shape[-2:])
        if weight.device == device:
            return rule(stack)
        # In halves, so that the plain values and the room for rounding stay under its size.
        halves = stack.split(2 * -(-stack.shape[1] // 4), 1)
        return matrices.joined([rule(half.to(device)) for half in halves], 1)

    def install(self, module: Any, weights: Mapping[str, Any]) -> None:
        if self.is_block_fp8:
            becoming.become_fp8(module, weights, self.block_size)
        else:
            becoming.become_packed(module, weights, self.format in ("fp8", "int8"))


def recipe_for(format: Any, block_size: BlockSize, group_size: Any) -> Recipe:
    modes.choose("format", format, _MULTIPLES)
    block: Any = tuple(block_size) if isinstance(block_size, (tuple, list)) else block_size
    if format != "fp8" and block != USUAL_BLOCK:
        raise ValueError(f"block_size is {block_size!r}, but goes with format 'fp8' only")
    if group_size is not None:
        if format != "int4":
            raise ValueError(f"group_size is {group_size!r}, but goes with format 'int4' only")
        modes.choose("group_size", group_size, dict.fromkeys(_INT4_GROUPS, 0))
    if format != "fp8":
        return Recipe(format, None, group_size)
    if block == (1, None):
        return Recipe(format, block)
    return Recipe(format, checked_block(block, "None, (1, None),"))
