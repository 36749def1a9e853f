"""Integer and packed operands, each with the values that it stands for. NumPy does the packing."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from . import reference
from .checks import assert_exact
from .data import BF16, E8M0, F16, F32

I8, U8, I32 = torch.int8, torch.uint8, torch.int32
RANGES = {
    "int8": (-128, 127),
    "uint8": (0, 255),
    "int4": (-8, 7),
    "uint4": (0, 15),
    "binary": (0, 1),
}
E2M1 = [sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
NF4 = [
    *[-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635],
    *[-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725],
    *[0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941],
    *[0.7229568362236023, 1.0],
]
FP4 = [sign * size / 12 + 0.0 for sign in (1, -1) for size in (0, 0.0625, 8, 12, 4, 6, 2, 3)]


@dataclass
class Format:
    constant: str  # in gemm_kernels.h
    levels: list
    scale_type: torch.dtype  # as checkpoints have it
    # What `quantize_packed` does: its scale for a group's amax and span, and its sizes of groups.
    scale: Callable
    default_group: int
    other_groups: tuple = ()


FOUR_BIT = {
    "int4": Format(
        "GK_INT4", [*range(8), *range(-8, 0)], BF16, lambda amax, _: amax / 7, 128, (-1,)
    ),
    "uint4": Format("GK_UINT4", [*range(16)], F16, lambda _, span: span / 15, 128, (32,)),
    "nf4": Format("GK_NF4", NF4, F32, lambda amax, _: amax, 64, (128,)),
    "mxfp4": Format(
        "GK_FLOAT4_E2M1", E2M1, E8M0, lambda amax, _: 2 ** (amax.log2().floor() - 2), 32
    ),
    "fp4": Format("GK_FP4", FP4, F32, lambda amax, _: amax, 64),
}
LEVELS = {name: format.levels for name, format in FOUR_BIT.items()}


@dataclass
class Known:
    """An operand on the device, and its values on the CPU."""

    operand: object
    values: torch.Tensor


def packed_bytes(elements, format):
    """Along the last axis. Unused bits are ones, so that reading them shows."""
    width = 1 if format == "binary" else 4
    bits = (elements.numpy()[..., None] >> np.arange(width)) & 1
    bits = bits.reshape(*elements.shape[:-1], width * elements.shape[-1])
    return torch.from_numpy(~np.packbits(1 - bits, axis=-1, bitorder="little"))


def packed(gk, data, elements, format, layout="contiguous", **parts):
    """The layout "transposed" packs along the rows, as a [K, N] matrix is stored."""
    axis = -2 if layout == "transposed" else -1
    stored = packed_bytes(elements.transpose(axis, -1), format).transpose(axis, -1)
    padding = -elements.shape[axis] % (8 if format == "binary" else 2)
    parts = {name: data.put(part) for name, part in parts.items() if part is not None}
    return gk.Packed(data.put(stored, layout), format, axis=axis, padding=padding, **parts)


def integers(gk, data, shape, format, layout="contiguous", block=None, scale_type=F32, values=None):
    """Over the format's whole range, in int64. With a block they have scales, and are float64."""
    if values is None:
        values = torch.randint(RANGES[format][0], RANGES[format][1] + 1, shape)
    scale, real = None, values
    if block is not None:
        spread = RANGES[format][1] * max(shape[-1], 1) ** 0.25
        scale = ((0.5 + torch.rand(reference.scale_shape(shape, block))) / spread).to(scale_type)
        real = reference.real((values, scale))
    if format not in ("int8", "uint8"):
        return Known(packed(gk, data, values, format, layout, scale=scale), real)
    stored = data.put(values.to(getattr(torch, format)), layout)
    return Known(stored if scale is None else (stored, data.put(scale)), real)


def four_bit(gk, data, shape, format, block=(1, 32), layout="contiguous", shuffled=False):
    """Weights that keep a product near 1. The values are fp32, as they are defined to the bit."""
    codes = torch.randint(16, shape)
    values = torch.tensor(list(LEVELS[format]), dtype=F32)[codes]
    scale = 0.5 + torch.rand(reference.scale_shape(shape, block))
    scale = scale * 2 / (max(LEVELS[format]) * max(shape[-1], 1) ** 0.5)
    scale = scale.to(FOUR_BIT[format].scale_type)
    zero_point = order = None
    if format == "uint4":
        zero_point = torch.randint(16, scale.shape, dtype=U8)
        values = values - reference.spread(zero_point, shape)
    values = values * reference.spread(scale.float(), shape)
    if shuffled:
        order = torch.rand(*shape[:-2], shape[-1]).argsort(-1)
        values, order = values.gather(-1, order.unsqueeze(-2).expand(shape)), order.int()
    parts = {"scale": scale, "zero_point": zero_point, "order": order}
    return Known(packed(gk, data, codes, format, layout, **parts), values)


def exact_product(a, b, format):
    if format == "binary":
        return (a[..., None, :] ^ b).sum(-1)
    return a @ b.mT


def assert_equal(result, expected, dtype=I32):
    assert result.dtype == dtype
    assert_exact(result.cpu().double(), expected.double())


def rounded(values, dtype):
    return values.round().clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max)
