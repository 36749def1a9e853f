"""A linear layer's training step, and the weight gradients of experts."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tests.support import reference
from tests.support.reference import E4M3, Scaled

from ... import peers
from ...checks import BF16_TOLERANCE, RowCheck, dense_check, sample
from ...results import OURS, Row
from ...shapes import Dense, Grouped
from ...timing import GROUPED_CALLS, Contender
from ..base import Bench, Suite

_TWO_CASTS = 0.045  # rounding both operands to e4m3 costs 3.8%
_BLOCK = 128


def step(bench: Bench, shape: Dense) -> Iterator[Row]:
    m, n, k = shape
    x, weight, gradient = (bench.values(size, torch.bfloat16) for size in ((m, k), (n, k), (m, n)))
    products = [(x, weight), (gradient, weight.t()), (gradient.t(), x.t())]
    exact = [dense_check(a, b) for a, b in products]

    def contender(layer: Callable[[Tensor, Tensor], Tensor], tolerance: float) -> Contender:
        def run(call: int) -> list[Tensor]:
            leaves = x.detach().requires_grad_(), weight.detach().requires_grad_()
            result = layer(*leaves)
            return [result.detach(), *torch.autograd.grad(result, leaves, gradient)]

        checks = [RowCheck(check.rows, check.expected, tolerance) for check in exact]
        return Contender(
            run, lambda results: max(c(result) for c, result in zip(checks, results, strict=True))
        )

    contenders = {
        OURS: contender(functools.partial(bench.gk.linear, compute_dtype=E4M3), _TWO_CASTS),
        "torch bf16": contender(F.linear, BF16_TOLERANCE),
    }
    yield Row(str(shape), "all", m, bench.race(contenders, GROUPED_CALLS), ["torch bf16"])


def _gradient_check(a: Scaled, b: Scaled, ks: Sequence[int]) -> RowCheck:
    ends, height = [0, *itertools.accumulate(ks)], len(a[0])
    rows, expected = [], []
    for group in sample(len(ks), 3):
        first, end = ends[group], ends[group + 1]
        left, right = (
            reference.real((data[:, first:end], scale[:, first // _BLOCK : end // _BLOCK]))
            for data, scale in (a, b)
        )
        rows += [group * height + row for row in sample(height, 8)]
        expected.append(left[sample(height, 8)] @ right.T)
    return RowCheck(rows, torch.cat(expected))


def _one_after_another(operand: Scaled, ks: list[int]) -> Scaled:
    data, scale = operand
    parts = data.view(torch.uint8)[:, : sum(ks)].split(ks, dim=1)
    return torch.cat([part.flatten() for part in parts]).view(E4M3), scale[:, : sum(ks) // _BLOCK]


def weight_gradients(bench: Bench, case: Grouped) -> Iterator[Row]:
    cast, counts = bench.gk._quantize.transposed.quantize_transposed, case.counts()
    multiply = bench.gk._gemm.k_grouped.k_grouped_gemm
    offsets = torch.tensor(counts).cumsum(0).int().to(bench.device)
    (a, _, ends), (b, _, _) = (
        cast(bench.values((sum(counts), width), torch.bfloat16), offsets)
        for width in (case.n, case.k)
    )
    ks = [peers.round_up(count, _BLOCK) for count in counts]
    check = _gradient_check(a, b, ks)
    flat = _one_after_another(a, ks), _one_after_another(b, ks)
    sizes = torch.tensor(ks).int().to(bench.device)
    total = torch.zeros(case.groups, case.n, case.k, device=bench.device)

    def check_and_clear(result: Tensor) -> float:
        try:
            return check.error(result)
        finally:
            total.zero_()

    def through(library: Any) -> Contender:
        def run(call: int) -> Tensor:
            library.k_grouped_fp8_gemm_nt_contiguous(*flat, total, ks, sizes, total)
            return total

        return Contender(run, check_and_clear)

    contenders = {
        OURS: Contender(lambda call: multiply(a, b, ends, torch.bfloat16), check),
        f"{OURS} added to fp32": through(bench.gk.deep_gemm),
        **peers.with_each_pdl_setting("DeepGEMM/", lambda: through(peers.deep_gemm())),
    }
    row = Row(str(case), "all", case.rows, bench.race(contenders, GROUPED_CALLS), ["DeepGEMM"])
    _, added, theirs = row.times().values()
    if added is not None and theirs is not None:
        row.facts["Speed, added to fp32"] = theirs / added
    yield row


SUITES: dict[str, Suite[Any]] = {
    "training": Suite(
        "Forward and backward of `linear` on bf16 master weights in FP8, casts included, against "
        "torch in bf16.",
        [Dense(8192, 8192, 8192), Dense(4096, 14336, 4096), Dense(4096, 4096, 4096)],
        step,
    ),
    "weight_gradients": Suite(
        "The experts' FP8 weight gradients as a new bf16 tensor, which is what `moe`'s backward "
        "pass makes; and added to fp32 through the `deep_gemm` submodule, DeepGEMM's only form.",
        [
            Grouped(8, 4096, 4096, 7168, "uniform"),
            Grouped(16, 2048, 7168, 2048, "uniform"),
            Grouped(128, 512, 1536, 2048, "uniform"),
        ],
        weight_gradients,
    ),
}
