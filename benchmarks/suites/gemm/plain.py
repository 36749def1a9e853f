"""Dense products of plain floats."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from ... import shapes
from ...checks import RowCheck, dense_check
from ...operands import rotation_calls
from ...results import OURS, Row
from ...shapes import Dense
from ...timing import Contender
from ..base import Bench, Suite

# Wide enough for torch, which may add up the parts of a split K in the operands' type.
_TOLERANCES = {torch.float16: 1e-3, torch.bfloat16: 5e-3, torch.float32: 1e-5}


def _contenders(
    bench: Bench, a: Tensor, weights: list[Tensor], accumulate: bool
) -> dict[str, Contender]:
    def b(call: int) -> Tensor:
        return weights[call % len(weights)]

    check = dense_check(a, b(0), _TOLERANCES[a.dtype])
    if not accumulate:
        return {
            OURS: bench.gemm(a, weights, check),
            "torch": Contender(lambda call: a @ b(call).t(), check),
        }
    ours = bench.values((len(a), len(b(0))), a.dtype) * a.shape[1] ** 0.5
    theirs = ours.clone()
    error = RowCheck(check.rows, check.expected + ours[list(check.rows)], check.tolerance).error
    return {
        OURS: Contender(lambda call: bench.gk.gemm(a, b(call), c=ours, out=ours), error),
        "torch": Contender(lambda call: theirs.addmm_(a, b(call).t()), error),
    }


def plain(bench: Bench, shape: Dense) -> Iterator[Row]:
    m, n, k = shape
    for dtype, form in itertools.product(_TOLERANCES, ("nt", "nn", "tn", "tt", "nt + c")):
        a = bench.values((m, k), dtype) if form[0] == "n" else bench.values((k, m), dtype).t()
        weights = bench.copies((n, k), dtype)
        if form[1] == "n":
            weights = [weight.view(k, n).t() for weight in weights]
        contenders = _contenders(bench, a, weights, accumulate=form.endswith("c"))
        name = str(dtype).removeprefix("torch.")
        outcomes = bench.race(contenders, rotation_calls(len(weights)))
        yield Row(f"{shape} {name} {form}", name, m, outcomes, ["torch"])


SUITES = {
    "plain": Suite(
        "`gemm` on plain floats in every transposition, and added to `c` in place, against torch.",
        shapes.dense_shapes((16, 2048), [(2048, 4096)]),
        plain,
    ),
}
