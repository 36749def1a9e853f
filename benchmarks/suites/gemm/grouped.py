"""Grouped products."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from tests.support.reference import E4M3, Scaled

from ... import peers, shapes
from ...checks import grouped_check
from ...peers import GROUP_LAYOUTS, DeepGemmProduct, GroupedWork
from ...results import OURS, Row
from ...shapes import Grouped
from ...timing import GROUPED_CALLS, Contender
from ..base import Bench, Suite


def grouped_work(bench: Bench, b: Scaled, counts: list[int]) -> GroupedWork:
    a = bench.activations(sum(counts), b[0].shape[-1])
    return GroupedWork(a, b, grouped_check(a, b, counts))


def _offsets(bench: Bench, counts: list[int]) -> Tensor:
    return torch.tensor(counts).cumsum(0).int().to(bench.device)


def _size_range(case: Grouped) -> str:
    return "up to 256 rows a group" if case.rows <= 256 else "above 256 rows a group"


def _masked(bench: Bench, work: GroupedWork, counts: list[int]) -> Contender:
    product = DeepGemmProduct.grouped("masked", work.b[0].shape[1], work.b[0].shape[2], counts)
    padding = peers.Padding(product, counts)
    a = bench.gk.quantize(padding.pad(bench.gk.dequantize(work.a, torch.float32)))
    options = {
        "counts": torch.tensor(counts).int().to(bench.device),
        "expected_rows": product.expected_rows,
        "out": torch.empty(
            *product.row_shape, product.n, dtype=torch.bfloat16, device=bench.device
        ),
    }
    check = work.check.moved(padding.place)
    return Contender(lambda call: bench.gk.grouped_gemm(a, work.b, **options), check)


def grouped(bench: Bench, case: Grouped) -> Iterator[Row]:
    counts = case.counts()
    offsets = _offsets(bench, counts)
    (data,) = bench.pooled([(case.groups, case.n, case.k)], E4M3)
    work = grouped_work(bench, bench.scaled(data), counts)
    contenders = {
        OURS: Contender(lambda call: bench.gk.grouped_gemm(work.a, work.b, offsets), work.check),
        f"{OURS} masked": peers.guarded(lambda: _masked(bench, work, counts)),
        **peers.deep_gemm_grouped([work], counts),
    }
    outcomes = bench.race(contenders, GROUPED_CALLS, before=bench.l2_flush())
    yield Row(str(case), _size_range(case), case.rows, outcomes, ["DeepGEMM"])


def grouped_bf16(bench: Bench, case: Grouped) -> Iterator[Row]:
    counts = case.counts()
    offsets = _offsets(bench, counts)
    a = bench.values((sum(counts), case.k), torch.bfloat16)
    (b,) = bench.pooled([(case.groups, case.n, case.k)], torch.bfloat16)
    check = grouped_check(a, b, counts)
    contenders = {
        OURS: Contender(lambda call: bench.gk.grouped_gemm(a, b, offsets), check),
        "torch": Contender(lambda call: torch._grouped_mm(a, b.mT, offsets), check),
    }
    outcomes = bench.race(contenders, GROUPED_CALLS, before=bench.l2_flush())
    yield Row(str(case), _size_range(case), case.rows, outcomes, ["torch"])


def _grouped_products(case: Grouped) -> list[DeepGemmProduct]:
    return [DeepGemmProduct.grouped(kind, case.n, case.k, case.counts()) for kind in GROUP_LAYOUTS]


SUITES = {
    "grouped": Suite(
        "`grouped_gemm` in FP8 on unpadded rows, against DeepGEMM's better layout with the padding "
        "done beforehand. L2 is flushed before each call, and the flush's time is subtracted.",
        [*shapes.GROUPED, *shapes.SMALL_GROUPS],
        grouped,
        _grouped_products,
    ),
    "grouped-bf16": Suite(
        "`grouped_gemm` in bf16, against `torch._grouped_mm`.",
        [case for case in shapes.GROUPED if case.routing == "uniform"],
        grouped_bf16,
    ),
}
