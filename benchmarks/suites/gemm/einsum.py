"""The per-head projections of multi-head latent attention, against torch.einsum in bf16."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from tests.support import reference
from tests.support.reference import E4M3, Operand

from ...checks import RowCheck, sample
from ...operands import rotation_calls
from ...results import OURS, Row
from ...timing import Contender
from ..base import Bench, Suite

_TOLERANCE = 5e-3  # wide enough for torch, which may add up the parts of a split K in bf16


class Heads(NamedTuple):
    batch: int
    heads: int
    n: int
    k: int
    weight_axes: str = "n k"

    def __str__(self) -> str:
        return f"{self.batch}x{self.heads}x{self.n}x{self.k} [{self.weight_axes}]"

    def shrunk(self) -> Heads:
        return Heads(3, 2, 128, 128, self.weight_axes)


def per_head(bench: Bench, case: Heads) -> Iterator[Row]:
    pattern = f"b h k, h {case.weight_axes} -> b h n"
    sizes = {"n": case.n, "k": case.k}
    shape = (case.heads, *[sizes[axis] for axis in case.weight_axes.split()])
    x, weights = (
        bench.values((case.batch, case.heads, case.k), torch.bfloat16),
        bench.copies(shape, torch.bfloat16),
    )

    def check(a: Operand, b: Operand) -> RowCheck:
        rows = sample(case.batch * case.heads, 64)
        expected = torch.einsum(pattern, reference.real(a), reference.real(b))
        return RowCheck(rows, expected.flatten(0, 1)[rows], _TOLERANCE)

    def ours(a: Operand, copies: list[Any], **options: bool) -> Contender:
        return Contender(
            lambda i: bench.gk.einsum(a, copies[i % len(copies)], pattern, **options),
            check(a, copies[0]),
        )

    contenders = {
        OURS: ours(x, weights),
        f"{OURS} batch-invariant": ours(x, weights, batch_invariant=True),
        "torch.einsum": Contender(
            lambda i: torch.einsum(pattern, x, weights[i % len(weights)]), check(x, weights[0])
        ),
    }
    if case.weight_axes == "n k":
        scaled = [bench.scaled(data) for data in bench.copies(shape, E4M3)]
        contenders[f"{OURS} in FP8"] = ours(bench.gk.quantize(x), scaled)
    calls = rotation_calls(len(bench.copies(shape, E4M3)))
    outcomes = bench.race(contenders, calls)
    yield Row(str(case), f"{case.heads} heads", case.batch, outcomes, ["torch.einsum"])


# DeepSeek-V3's two projections, on one GPU and on an eighth of the heads.
_PROJECTIONS = [(512, 128, "k n"), (512, 128, "n k"), (128, 512, "n k")]

SUITES = {
    "einsum": Suite(
        "`einsum` with a matrix for each head, in bf16, against `torch.einsum`.",
        [
            Heads(batch, heads, *projection)
            for heads in (128, 16)
            for projection in _PROJECTIONS
            for batch in (1, 16, 128, 1024)
        ],
        per_head,
    ),
}
