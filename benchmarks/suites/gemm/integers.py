"""Products of int8."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from ... import shapes
from ...checks import RowCheck, sample
from ...operands import rotation_calls
from ...results import OURS, Row
from ...shapes import Dense
from ...timing import Contender, in_turn
from ..base import Bench, Suite


def int8(bench: Bench, shape: Dense) -> Iterator[Row]:
    m, n, k = shape
    a, b = (
        bench.gk.quantize(bench.values((rows, k), torch.bfloat16), torch.int8, block=(1, None)).data
        for rows in (m, n)
    )
    weights, rows = bench.cold_copies(b), sample(m, 48)
    check = RowCheck(rows, a[rows].double() @ b.double().t(), tolerance=0.0).error
    contenders = {
        OURS: Contender(in_turn(weights, lambda weight: bench.gk.gemm(a, weight)), check),
        "torch": Contender(in_turn(weights, lambda weight: torch._int_mm(a, weight.t())), check),
    }
    outcomes = bench.race(contenders, rotation_calls(len(weights)))
    yield Row(str(shape), "int8", m, outcomes, ["torch"])


SUITES = {
    "int8": Suite(
        "`gemm` on int8 with an exact int32 result, against `torch._int_mm`.",
        shapes.dense_shapes([4096], shapes.FORMAT_LAYERS),
        int8,
    ),
}
