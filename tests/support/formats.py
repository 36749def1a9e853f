"""Integer and packed operands, each with the values that it stands for. NumPy does the packing."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from . import reference
from .checks import assert_exact
from .data import BF16, E8M0, F16, F32
from .reference import E4M3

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
E4M3_LEVELS = torch.arange(256).to(U8).view(E4M3).float().tolist()
FP4 = [sign * size / 12 + 0.0 for sign in (1, -1) for size in (0, 0.0625, 8, 12, 4, 6, 2, 3)]


@dataclass
class Format:
    constant: str  # in gemm_kernels/base.h
    levels: list
    scale_type: torch.dtype  # as checkpoints have it
    # What `quantize_packed` does: its scale for a group's amax and span, and its sizes of groups.
    scale: Callable
    default_group: int
    other_groups: tuple = ()
    has_global_scale: bool = False


WEIGHT_FORMATS = {
    "int4": Format(
        "GK_INT4", [*range(8), *range(-8, 0)], BF16, lambda amax, _: amax / 7, 128, (-1,)
    ),
    "uint4": Format("GK_UINT4", [*range(16)], F16, lambda _, span: span / 15, 128, (32,)),
    "nf4": Format("GK_NF4", NF4, F32, lambda amax, _: amax, 64, (128,)),
    "mxfp4": Format(
        "GK_FLOAT4_E2M1", E2M1, E8M0, lambda amax, _: 2 ** (amax.log2().floor() - 2), 32
    ),
    "fp4": Format("GK_FP4", FP4, F32, lambda amax, _: amax, 64),
    "nvfp4": Format("GK_NVFP4", E2M1, E4M3, lambda amax, _: amax / 6, 16, has_global_scale=True),
    "int8": Format(
        "GK_PACKED_INT8",
        [*range(128), *range(-128, 0)],
        BF16,
        lambda amax, _: amax / 127,
        128,
        (-1,),
    ),
    "uint8": Format("GK_PACKED_UINT8", [*range(256)], F16, lambda _, span: span / 255, 128, (16,)),
    "e4m3": Format("GK_PACKED_E4M3", E4M3_LEVELS, F32, lambda amax, _: amax / 448, 128),
}
LEVELS = {name: format.levels for name, format in WEIGHT_FORMATS.items()}


@dataclass
class Known:
    """An operand on the device, and its values on the CPU."""

    operand: object
    values: torch.Tensor


def bits_of(format):
    return 1 if format == "binary" else len(LEVELS[format]).bit_length() - 1


def random_codes(shape, format):
    """Codes of finite values, and those values in fp32."""
    levels = torch.tensor(LEVELS[format], dtype=F32)
    codes = torch.randint(len(levels), shape)
    codes = torch.where(levels[codes].isfinite(), codes, 0)
    return codes, levels[codes]


def random_zero_points(shape, format):
    return torch.randint(len(LEVELS[format]), shape, dtype=U8) if "uint" in format else None


def packed_bytes(elements, format):
    """Along the last axis. Unused bits are ones, so that reading them shows."""
    width = bits_of(format)
    bits = (elements.numpy()[..., None] >> np.arange(width)) & 1
    bits = bits.reshape(*elements.shape[:-1], width * elements.shape[-1])
    return torch.from_numpy(~np.packbits(1 - bits, axis=-1, bitorder="little"))


def packed(gk, data, elements, format, layout="contiguous", **parts):
    """The layout "transposed" packs along the rows, as a [K, N] matrix is stored."""
    axis = -2 if layout == "transposed" else -1
    stored = packed_bytes(elements.transpose(axis, -1), format).transpose(axis, -1)
    padding = -elements.shape[axis] % (8 // bits_of(format))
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


def packed_weights(gk, data, shape, format, block=(1, 32), layout="contiguous", shuffled=False):
    """Weights that keep a product near 1. The values are fp32, as they are defined to the bit."""
    row, (codes, values) = WEIGHT_FORMATS[format], random_codes(shape, format)
    scale = 0.5 + torch.rand(reference.scale_shape(shape, block))
    scale = scale * 2 / (max(LEVELS[format]) * max(shape[-1], 1) ** 0.5)
    zero_point, order, global_scale = random_zero_points(scale.shape, format), None, None
    if row.has_global_scale:  # powers of two, so that `values.to(dtype)` is what products use
        global_scale = 2.0 ** torch.randint(-10, -7, (*shape[:-1], 1))
        scale = scale * 2**9
    scale = scale.to(row.scale_type)
    if zero_point is not None:
        values = values - reference.spread(zero_point, shape)
    values = values * reference.spread(scale.float(), shape)
    if global_scale is not None:
        values = values * global_scale
    if shuffled:
        order = torch.rand(*shape[:-2], shape[-1]).argsort(-1)
        values, order = values.gather(-1, order.unsqueeze(-2).expand(shape)), order.int()
    parts = {"scale": scale, "zero_point": zero_point, "order": order, "global_scale": global_scale}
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
