"""Drawn shapes, strides and types, and comparisons with torch on the CPU."""

import math
import random
import re

import torch

from tools.manifest import ROOT

from ..support.data import BF16, F16, F32, LAYOUTS

F64, I64, BOOL = torch.float64, torch.int64, torch.bool
REALS = [F32, BF16, F16, F64]
WHOLES = [I64, torch.int32, torch.int16, torch.int8, torch.uint8]
FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]
COMPUTABLE = [*REALS, *WHOLES, BOOL]
TYPES_OF = {
    "FLOATS": REALS,
    "INTEGERS": WHOLES,
    "NUMBERS": REALS + WHOLES,
    "BITS": [*WHOLES, BOOL],
    **dict.fromkeys(["ALL", "TEST", "SELECT"], COMPUTABLE),
}

_HEADER = ROOT / "gemm-kernels/include/gemm_kernels/tensor_table.h"
# name: the types column, the count of operands, and their names.
TABLE = {
    name: (types, int(operands), names.split())
    for name, types, operands, names in re.findall(
        r'X\(\w+, (\w+), \d+, (\w+), (\d), "(.*)"\)', _HEADER.read_text()
    )
}

# One rounding for the 16-bit types, and a few for the types that are computed in.
PRECISION = {BF16: 2**-8 + 1e-5, F16: 2**-11 + 1e-5, F32: 4e-6, F64: 1e-13}


def draws(count, *seed):
    return [random.Random(f"{seed} {number}") for number in range(count)]


def drawn_shape(rng, most=3000, least_rank=0):
    sizes = [1, 1, 2, 3, 4, 5, 8, 16, 17, 36, 64, 130, 1028]
    while True:
        shape = [rng.choice(sizes) for _ in range(rng.randint(least_rank, 5))]
        if math.prod(shape) <= most:
            return shape


def laid_out(data, rng, tensor):
    """On the device, with its axes in any order in memory, and maybe with gaps."""
    order = list(range(tensor.dim()))
    if rng.random() < 0.5:
        rng.shuffle(order)
    layout = rng.choice(["contiguous", "padded", *LAYOUTS])
    stored = data.put(tensor.permute(order), layout)
    return stored.permute([order.index(axis) for axis in range(tensor.dim())])


def blank(data, rng, like):
    """Like `laid_out`, with every bit set, as the gaps have."""
    return laid_out(data, rng, data.nans(like.shape, like.dtype).cpu())


def values(shape, dtype):
    if dtype.is_floating_point:
        return torch.randn(shape, dtype=F64).to(dtype)
    least, most = (0, 2) if dtype == BOOL else (-9 * dtype.is_signed, 10)
    return torch.randint(least, most, shape).to(dtype)


def special_values(dtype):
    if dtype == BOOL:
        return torch.tensor([False, True])
    if dtype.is_floating_point:
        sizes = torch.tensor([0, 1e-3, 0.3, 0.5, 1, 1.5, 2, 2.5, 7, 30, math.inf], dtype=F64)
        return torch.cat([sizes, -sizes, torch.tensor([math.nan])]).to(dtype)
    limits = torch.iinfo(dtype)
    return torch.tensor([0, 1, 2, 3, 7, 8, 64, 100, -1, -2, -7, limits.min, limits.max]).to(dtype)


def exact(value):
    """What the reference computes with."""
    if not isinstance(value, torch.Tensor):
        return value
    dtype = F64 if value.is_floating_point() else value.dtype
    # torch's gradient of a batch norm is wrong under some strides.
    return value.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)


def assert_matches(result, expected, scale=1.0):
    """Floats may be off by their precision, and by that of the arithmetic on terms of `scale`."""
    assert result.shape == expected.shape
    result = result.cpu()
    if not result.is_floating_point():
        torch.testing.assert_close(result, expected, rtol=0, atol=0)
        return
    rounded = expected.to(result.dtype).double()
    expected = torch.where(rounded.isinf(), rounded, expected)
    slack = scale * PRECISION[F64 if result.dtype == F64 else F32]
    slack += 2**-25 if result.dtype == F16 else 0  # half of a subnormal's step
    torch.testing.assert_close(
        result.double(), expected, rtol=PRECISION[result.dtype], atol=slack, equal_nan=True
    )


# Shapes and the axes of their lines, which reach each way of sharing lines among threads.
LINES = {
    "short rows": ((70, 5), (1,)),
    "rows within a warp": ((9, 200), (1,)),
    "rows of several warps": ((3, 1500), (1,)),
    "ragged rows": ((3, 1027), (1,)),
    "many long rows": ((100, 2100), (1,)),
    "split rows": ((2, 50_000), (1,)),
    "few columns": ((700, 3), (0,)),
    "short columns": ((3, 1300), (0,)),
    "many columns": ((70, 3100), (0,)),
    "middle axis": ((3, 50, 44), (1,)),
    "split columns": ((1500, 38), (0,)),
    "outer and inner axes": ((300, 3, 132), (0, 2)),
    "everything": ((210, 333), (0, 1)),
}
SINGLE_AXIS_LINES = {name: line for name, line in LINES.items() if len(line[1]) == 1}
