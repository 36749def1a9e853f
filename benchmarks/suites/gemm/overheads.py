"""What surrounds a product: quantising its input, and the host's time to launch it."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from tests.support import reference

from ... import peers, shapes
from ...checks import dense_check
from ...operands import rotation_calls
from ...results import OURS, Row
from ...shapes import Dense, row_range
from ...timing import Contender
from ..base import Bench, Suite
from .dense import in_bf16

_HOST_CALLS = 200  # too few to fill the launch queue, which would make the host wait


def _with_and_without_cast(bench: Bench, shape: Dense) -> tuple[dict[str, Contender], int]:
    """The contenders, and the calls of a graph."""
    x, weights = bench.values((shape.m, shape.k), torch.bfloat16), bench.weights(shape.n, shape.k)
    check = dense_check(reference.quantize(x), weights[0])
    contenders = {
        OURS: Contender(lambda call: bench.gk.linear(x, weights[call % len(weights)]), check),
        "gemm alone": bench.gemm(bench.gk.quantize(x), weights, check),
    }
    return contenders, rotation_calls(len(weights))


def linear(bench: Bench, shape: Dense) -> Iterator[Row]:
    outcomes = bench.race(*_with_and_without_cast(bench, shape))
    row = Row(str(shape), f"M = {shape.m}", shape.m, outcomes, ["gemm alone"])
    whole, part = row.times().values()
    if whole is not None and part is not None:
        row.facts["Extra time"] = whole - part
    yield row


def linear_many(bench: Bench, shape: Dense) -> Iterator[Row]:
    contenders, calls = _with_and_without_cast(bench, shape)
    outcomes = bench.race({**contenders, "bf16": in_bf16(bench, shape)}, calls)
    yield Row(str(shape), row_range(shape.m), shape.m, outcomes, ["bf16"])


def host(bench: Bench, shape: Dense) -> Iterator[Row]:
    m, n, k = shape
    x = bench.values((m, k), torch.bfloat16)
    a, weights = bench.gk.quantize(x), bench.weights(n, k)[:1]
    check = dense_check(a, weights[0])
    whole_a, whole_b = bench.activations(m, k, (None, None)), bench.weights(n, k, (None, None))[:1]
    contenders = {
        OURS: bench.gemm(a, weights, check),
        "torch._scaled_mm": peers.scaled_mm(whole_a, whole_b, dense_check(whole_a, whole_b[0])),
        f"{OURS} linear": Contender(lambda call: bench.gk.linear(x, weights[0]), check),
    }
    outcomes = bench.race(contenders, _HOST_CALLS, graphs=False)
    yield Row(str(shape), "eager", m, outcomes, ["torch._scaled_mm"])


SUITES = {
    "linear": Suite(
        "`linear` from bf16, against `gemm` on an input that is quantised already.",
        shapes.dense_shapes((1, 4, 16), shapes.DEEPSEEK_LAYERS),
        linear,
    ),
    "linear-many": Suite(
        "`linear` from bf16 on FP8 weights, its cast included, against bf16 weights in torch. "
        "`gemm` on an input that is quantised already gives context.",
        [shape for shape in (*shapes.DENSE, *shapes.MODELS) if shape.m > 128],
        linear_many,
    ),
    "host": Suite(
        "The host's time for an eager call that allocates its result.",
        shapes.dense_shapes((16, 512), [(2048, 1024)]),
        host,
        needs_idle_host=True,
    ),
}
