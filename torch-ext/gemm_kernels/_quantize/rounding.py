"""Ways to round groups of weights, which lie along the last axis, to a packed format."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

AMAX_FLOOR = 1e-30
_E8M0_NAN = 255
_E4M3_LEAST, _E4M3_MOST = 2**-9, 448

# Gives the values of the format's codes, as the core has them.
Levels = Callable[[], Tensor]


class Rounded(NamedTuple):
    elements: Tensor
    scale: Tensor
    zero_point: Tensor | None = None


# Takes fp32 groups and `Levels`; and `global_scale`, by name, for a weight that has one.
Rule = Callable[..., Rounded]


def _nearest(x: Tensor, levels: Tensor) -> Tensor:
    """The index of the nearest of some rising levels. A tie goes to the even index."""
    middles = (levels[:-1] + levels[1:]) / 2
    below = torch.bucketize(x, middles, out_int32=True)
    return torch.where(
        below % 2 == 0, below, torch.bucketize(x, middles, out_int32=True, right=True)
    )


def divided(x: Tensor, divisor: int) -> Tensor:
    """On CUDA, torch would turn a division by a Python number into a multiplication."""
    return x / torch.full_like(x, divisor)


def _amax(groups: Tensor) -> Tensor:
    return groups.abs().amax(-1, True).clamp(min=AMAX_FLOOR)


def _to_signed(most: int, groups: Tensor, _: Levels) -> Rounded:
    scale = divided(_amax(groups), most)
    return Rounded((groups / scale).round(), scale)


def _to_unsigned(most: int, groups: Tensor, _: Levels) -> Rounded:
    low, high = groups.amin(-1, True).clamp(max=0), groups.amax(-1, True).clamp(min=0)
    scale = (divided(high, most) - divided(low, most)).clamp(min=AMAX_FLOOR / most)
    zero_point = (-low / scale).round().nan_to_num(0)
    return Rounded((groups / scale).round() + zero_point, scale, zero_point.to(torch.uint8))


to_int4, to_int8 = partial(_to_signed, 7), partial(_to_signed, 127)
to_uint4, to_uint8 = partial(_to_unsigned, 15), partial(_to_unsigned, 255)


def to_e4m3(groups: Tensor, _: Levels) -> Rounded:
    scale = divided(_amax(groups), _E4M3_MOST)
    return Rounded((groups / scale).to(torch.float8_e4m3fn), scale)


def to_levels(groups: Tensor, levels: Levels) -> Rounded:
    """The fp32 scale takes the largest level to the group's largest magnitude."""
    values, codes = levels().sort(stable=True)
    scale = _amax(groups) / values.abs().amax()
    return Rounded(codes.byte()[_nearest(groups / scale, values)], scale)


def to_mxfp4(groups: Tensor, levels: Levels, headroom: float = 0) -> Rounded:
    """`headroom` is added to the significand of each group's largest magnitude."""
    amax = _amax(groups)
    bits = amax.view(torch.int32) + int(headroom * 2**23)
    # The largest power of two in e2m1 is 4, so the scale lies two exponents below the group's.
    exponent = torch.where(amax.isfinite(), (bits >> 23) - 2, _E8M0_NAN)
    magnitudes = _nearest(groups.abs() / (exponent << 23).view(torch.float32), levels()[:8])
    scale = exponent.to(torch.uint8).view(torch.float8_e8m0fnu)
    return Rounded(magnitudes + 8 * (groups < 0), scale)


def to_nvfp4(groups: Tensor, levels: Levels, global_scale: Tensor) -> Rounded:
    amax = _amax(groups)
    wanted = (divided(amax, 6) / global_scale).clamp(_E4M3_LEAST, _E4M3_MOST)
    scale = torch.where(amax.isfinite(), wanted, torch.nan).to(torch.float8_e4m3fn)
    magnitudes = _nearest(groups.abs() / (scale.float() * global_scale), levels()[:8])
    return Rounded(magnitudes + 8 * (groups < 0), scale)
