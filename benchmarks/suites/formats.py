"""Products of int8, and of bf16 with 4-bit weights."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .. import shapes
from ..checks import RowCheck, dense_check, sample
from ..operands import rotation_calls
from ..results import OURS, Row
from ..shapes import Dense
from ..timing import Contender, Run
from .base import Bench, Suite

_LAYERS = [(8192, 8192), (6144, 4096), (4096, 14336)]
_GROUP = 128
# Wide enough for torch, which may add up the parts of a split K in bf16.
_TORCH_TOLERANCE = 5e-3


def _cold_copies(bench: Bench, tensor: Tensor) -> list[Tensor]:
    return [tensor.clone() for _ in range(math.ceil(bench.cold_bytes / tensor.nbytes))]


def _in_turn(weights: Sequence[Any], multiply: Any) -> Run:
    return lambda call: multiply(weights[call % len(weights)])


def int8(bench: Bench, shape: Dense) -> Iterator[Row]:
    m, n, k = shape
    a, b = (
        bench.gk.quantize(bench.values((rows, k), torch.bfloat16), torch.int8, block=(1, None)).data
        for rows in (m, n)
    )
    weights, rows = _cold_copies(bench, b), sample(m, 48)
    check = RowCheck(rows, a[rows].double() @ b.double().t(), tolerance=0.0).error
    contenders = {
        OURS: Contender(_in_turn(weights, lambda weight: bench.gk.gemm(a, weight)), check),
        "torch": Contender(_in_turn(weights, lambda weight: torch._int_mm(a, weight.t())), check),
    }
    outcomes = bench.race(contenders, rotation_calls(len(weights)))
    yield Row(str(shape), "int8", m, outcomes, ["torch"])


def _torch_int4(bench: Bench, x: Tensor, weight: Any) -> Run:
    """It takes codes with 8 added, the even one in the high nibble, and an offset per group."""
    codes = (bench.gk.unpack(weight) + 8).view(torch.uint8)
    stored = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    terms = torch.stack([weight.scale.t(), torch.zeros_like(weight.scale.t())], -1).contiguous()
    copies = _cold_copies(bench, stored)
    return _in_turn(copies, lambda copy: torch._weight_int4pack_mm(x, copy, _GROUP, terms))


def four_bit(bench: Bench, shape: Dense) -> Iterator[Row]:
    m, n, k = shape
    gk, x = bench.gk, bench.values((m, k), torch.bfloat16)
    weight = gk.quantize_packed(bench.values((n, k), torch.bfloat16), "int4", group_size=_GROUP)
    weight = replace(weight, scale=weight.scale.bfloat16())
    plain = gk.unpack(weight) * weight.scale.repeat_interleave(_GROUP, 1)
    packed = [replace(weight, data=data) for data in _cold_copies(bench, weight.data)]
    check = dense_check(x, plain)
    wide_check = replace(check, tolerance=_TORCH_TOLERANCE)
    contenders = {
        OURS: Contender(_in_turn(packed, lambda copy: gk.linear(x, copy)), check),
        "bf16": Contender(_in_turn(_cold_copies(bench, plain), lambda w: x @ w.t()), wide_check),
    }
    if x.is_cuda and m <= 16:
        contenders["torch int4"] = Contender(_torch_int4(bench, x, weight), wide_check)
    outcomes = bench.race(contenders, rotation_calls(len(packed)))
    yield Row(str(shape), "few rows" if m <= 16 else "many rows", m, outcomes, ["bf16"])


SUITES = {
    "int8": Suite(
        "`gemm` on int8 with an exact int32 result, against `torch._int_mm`.",
        shapes.dense_shapes([4096], _LAYERS),
        int8,
    ),
    "four_bit": Suite(
        "`linear` on int4 weights in groups of 128, against bf16 weights in torch. "
        "`torch._weight_int4pack_mm` gives context for few rows.",
        shapes.dense_shapes((1, 16, 4096), _LAYERS),
        four_bit,
    ),
}
