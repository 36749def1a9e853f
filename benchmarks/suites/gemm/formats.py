"""Products of int8, and of 16-bit floats with 4-bit weights."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import shapes
from ...checks import RowCheck, dense_check, sample
from ...operands import rotation_calls
from ...peers_humming import humming_int4
from ...results import OURS, Row
from ...shapes import Dense, row_range
from ...timing import Contender, Run
from ..base import Bench, Suite

_GROUP = 128


class _Kind(NamedTuple):
    format: str
    scale_type: torch.dtype | None = None  # if it is not the quantiser's
    column_major: bool = False  # as the importers arrange scales and zero points
    token_type: torch.dtype = torch.bfloat16


_KINDS = {
    "int4": _Kind("int4", torch.bfloat16),
    "GPTQ or AWQ beside fp16": _Kind("uint4", torch.float16, True, torch.float16),
    "GPTQ or AWQ beside bf16": _Kind("uint4", torch.float16, True),
    "MXFP4": _Kind("mxfp4"),
    "NF4": _Kind("nf4", column_major=True),
    "int4 from the quantiser": _Kind("int4"),
    "uint4 from the quantiser": _Kind("uint4"),
    "NF4 from the quantiser": _Kind("nf4"),
}
# Wide enough for torch, which may add up the parts of a split K in bf16.
_TORCH_TOLERANCE = 5e-3
_REQUANTISED_TOLERANCE = 0.2
_FEW_ROWS = 16
_EVERY_POWER = [2**power for power in range(13)]
# With few rows, weights give way to their scales in L2. It takes this many times the copies to
# keep the scales out too.
_FOR_COLD_SCALES = 12


def _cold_copies(bench: Bench, tensor: Tensor, times: int = 1) -> list[Tensor]:
    return [tensor.clone() for _ in range(math.ceil(times * bench.cold_bytes / tensor.nbytes))]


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
    copies = [(copy, terms.clone()) for copy in _cold_copies(bench, stored)]
    return _in_turn(copies, lambda copy: torch._weight_int4pack_mm(x, copy[0], _GROUP, copy[1]))


def _four_bit_copies(bench: Bench, shape: Dense, kind: _Kind) -> tuple[list[Any], Tensor]:
    """Cold copies of a weight, scales included, and its values."""
    m, n, k = shape

    def copy_of(terms: Tensor) -> Tensor:
        return terms.mT.contiguous().mT if kind.column_major else terms.clone()

    weight = bench.gk.quantize_packed(bench.values((n, k), kind.token_type) / k**0.5, kind.format)
    scale, points = weight.scale.to(kind.scale_type or weight.scale.dtype), weight.zero_point
    copies = [
        replace(
            weight,
            data=data,
            scale=copy_of(scale),
            zero_point=None if points is None else copy_of(points),
        )
        for data in _cold_copies(bench, weight.data, _FOR_COLD_SCALES if m <= _FEW_ROWS else 1)
    ]
    return copies, bench.gk.dequantize(copies[0], kind.token_type)


def four_bit(bench: Bench, shape: Dense, kinds: Sequence[str]) -> Iterator[Row]:
    m, _, k = shape
    for kind in kinds:
        packed, plain = _four_bit_copies(bench, shape, _KINDS[kind])
        x = bench.values((m, k), plain.dtype)
        check = dense_check(x, plain)
        wide_check = replace(check, tolerance=_TORCH_TOLERANCE)
        in_16_bits = _in_turn(_cold_copies(bench, plain), partial(F.linear, x))
        contenders = {
            OURS: Contender(_in_turn(packed, partial(bench.gk.linear, x)), check),
            "16 bits": Contender(in_16_bits, wide_check),
        }
        if x.is_cuda and m <= _FEW_ROWS and kind == "int4":
            contenders["torch int4"] = Contender(_torch_int4(bench, x, packed[0]), wide_check)
        outcomes = bench.race(contenders, rotation_calls(len(packed)))
        yield Row(f"{shape} {kind}", f"{kind}, {row_range(m)}", m, outcomes, ["16 bits"])


def beside_humming(bench: Bench, shape: Dense) -> Iterator[Row]:
    m, _, k = shape
    packed, plain = _four_bit_copies(bench, shape, _KINDS["int4"])
    x = bench.values((m, k), plain.dtype)
    check = dense_check(x, plain)
    contenders = {
        OURS: Contender(_in_turn(packed, partial(bench.gk.linear, x)), check),
        "Humming": Contender(
            humming_int4(x, plain, _GROUP, len(packed)),
            replace(check, tolerance=_REQUANTISED_TOLERANCE),
        ),
    }
    outcomes = bench.race(contenders, rotation_calls(len(packed)))
    yield Row(str(shape), row_range(m), m, outcomes, ["Humming"])


SUITES = {
    "int8": Suite(
        "`gemm` on int8 with an exact int32 result, against `torch._int_mm`.",
        shapes.dense_shapes([4096], shapes.FORMAT_LAYERS),
        int8,
    ),
    "four_bit": Suite(
        "`linear` on int4 weights with a bf16 scale for each 128, against bf16 weights in torch. "
        "`torch._weight_int4pack_mm` gives context for few rows.",
        shapes.dense_shapes(_EVERY_POWER, shapes.FORMAT_LAYERS),
        partial(four_bit, kinds=["int4"]),
    ),
    "four_bit-humming": Suite(
        "`linear` on int4 weights with a bf16 scale for each 128, against Humming.",
        shapes.dense_shapes(
            _EVERY_POWER, [*shapes.FORMAT_LAYERS, (4096, 4096), (24576, 4096), (2560, 9728)]
        ),
        beside_humming,
    ),
    "four_bit-formats": Suite(
        "`linear` on the other kinds of 4-bit weights, against 16-bit weights in torch.",
        shapes.dense_shapes((1, 16, 64, 256, 4096), shapes.FORMAT_LAYERS),
        partial(four_bit, kinds=list(_KINDS)[1:]),
    ),
}
