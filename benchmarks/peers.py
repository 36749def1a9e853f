"""The contenders from other libraries, each with its inputs laid out beforehand as it likes them.

A name's part after "/" is a setting; a table shows each peer at its best setting.
"""

from __future__ import annotations

import bisect
import functools
import importlib
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tests.support.reference import Scaled

from .checks import RowCheck
from .timing import Contender

GROUP_LAYOUTS = ("contiguous", "masked")
PDL_SETTINGS = {"no pdl": False, "pdl": True}


def round_up(value: int, multiple: int) -> int:
    return multiple * math.ceil(value / multiple)


def guarded(build: Callable[[], Contender]) -> Contender:
    """A peer that cannot be set up fails in the race, where that is reported."""
    try:
        return build()
    except Exception as exception:
        reason = exception

        def fail(call: int) -> None:
            raise reason

        return Contender(fail)


@functools.cache
def deep_gemm() -> Any:
    return importlib.import_module("deep_gemm")


class DeepGemmProduct(NamedTuple):
    """All that DeepGEMM picks and compiles a kernel by."""

    layout: str  # "dense" or one of GROUP_LAYOUTS
    n: int
    k: int
    rows: int  # with padding; of each group if masked
    groups: int = 1
    expected_rows: int = 1

    @classmethod
    def grouped(cls, layout: str, n: int, k: int, counts: Sequence[int]) -> DeepGemmProduct:
        if layout == "contiguous":
            return cls(layout, n, k, sum(round_up(count, 128) for count in counts), len(counts))
        expected = math.ceil(sum(counts) / len(counts))
        return cls(layout, n, k, round_up(max(counts), 256), len(counts), expected)

    @property
    def row_shape(self) -> tuple[int, ...]:
        return (self.groups, self.rows) if self.layout == "masked" else (self.rows,)

    def bind(self, a: Scaled, indices: Tensor | None = None) -> Callable[[Scaled], Tensor]:
        """The product of `a` as a function of the weights."""
        library = deep_gemm()
        left = (a[0], library.get_mn_major_tma_aligned_tensor(a[1].contiguous()))
        out = torch.empty(*self.row_shape, self.n, dtype=torch.bfloat16, device=a[0].device)
        name, rest = {
            "dense": ("fp8_gemm_nt", ()),
            "contiguous": ("m_grouped_fp8_gemm_nt_contiguous", (indices,)),
            "masked": ("m_grouped_fp8_fp4_gemm_nt_masked", (indices, self.expected_rows)),
        }[self.layout]

        def multiply(b: Scaled) -> Tensor:
            getattr(library, name)(left, tuple(b), out, *rest, compiled_dims="nk")
            return out

        return multiply


def with_each_pdl_setting(name: str, build: Callable[[], Contender]) -> dict[str, Contender]:
    contender = guarded(build)

    def run(pdl: bool, call: int) -> Any:
        deep_gemm().set_pdl(pdl)
        return contender.run(call)

    return {
        f"{name}{setting}": Contender(functools.partial(run, pdl), contender.check)
        for setting, pdl in PDL_SETTINGS.items()
    }


def deep_gemm_dense(a: Scaled, weights: Sequence[Scaled], check: RowCheck) -> dict[str, Contender]:
    def build() -> Contender:
        n, k = weights[0][0].shape
        multiply = DeepGemmProduct("dense", n, k, len(a[0])).bind(a)
        return Contender(lambda call: multiply(weights[call % len(weights)]), check)

    return with_each_pdl_setting("DeepGEMM/", build)


class Padding:
    """Where rows that are sorted by group go in a layout with padded groups."""

    def __init__(self, product: DeepGemmProduct, counts: Sequence[int]) -> None:
        masked = product.layout == "masked"
        self.row_shape = product.row_shape
        self.counts = counts
        self.starts = [0, *itertools.accumulate(counts)]
        sizes = (product.rows if masked else round_up(count, 128) for count in counts)
        self.padded_starts = [0, *itertools.accumulate(sizes)]
        self.groups = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
        shifts = torch.tensor(self.padded_starts) - torch.tensor(self.starts)
        self.places = torch.arange(sum(counts)) + shifts[self.groups]

    def place(self, row: int) -> int:
        group = bisect.bisect_right(self.starts, row) - 1
        return self.padded_starts[group] + row - self.starts[group]

    def pad(self, rows: Tensor, fill: int = 0) -> Tensor:
        padded = rows.new_full((math.prod(self.row_shape), *rows.shape[1:]), fill)
        padded[self.places.to(rows.device)] = rows
        return padded.unflatten(0, self.row_shape)

    def pad_scaled(self, a: Scaled) -> Scaled:
        return self.pad(a[0].view(torch.uint8)).view(a[0].dtype), self.pad(a[1], fill=1)


class GroupedWork(NamedTuple):
    a: Scaled
    b: Scaled
    check: RowCheck


def deep_gemm_grouped(work: Sequence[GroupedWork], counts: Sequence[int]) -> dict[str, Contender]:
    """Contenders that run the products of `work` one after the other."""

    def build(layout: str) -> Contender:
        deep_gemm()  # before any padding is done for nothing
        steps, checks = [], []
        for a, b, check in work:
            product = DeepGemmProduct.grouped(layout, b[0].shape[1], b[0].shape[2], counts)
            padding = Padding(product, counts)
            indices = (
                torch.tensor(counts) if layout == "masked" else padding.pad(padding.groups, -1)
            )
            multiply = product.bind(padding.pad_scaled(a), indices.int().to(a[0].device))
            steps.append(functools.partial(multiply, b))
            checks.append(check.moved(padding.place))
        return Contender(
            lambda call: [step() for step in steps],
            lambda results: max(check(out) for check, out in zip(checks, results, strict=True)),
        )

    contenders: dict[str, Contender] = {}
    for layout in GROUP_LAYOUTS:
        contenders |= with_each_pdl_setting(
            f"DeepGEMM/{layout}, ", functools.partial(build, layout)
        )
    return contenders


def column_major(matrix: Tensor) -> Tensor:
    rows, cols = matrix.shape
    return matrix.new_empty(cols, rows).t().copy_(matrix)


def cublaslt_block(a: Scaled, weights: Sequence[Scaled], check: RowCheck) -> Contender:
    """1x128 scales on `a`; 128x128 or 1x128 on the weights."""

    def build() -> Contender:
        extra_rows = (0, 0, 0, -len(a[0]) % 4)
        data = F.pad(a[0].view(torch.uint8), extra_rows).view(a[0].dtype)
        scale = column_major(F.pad(a[1], extra_rows, value=1.0))
        row_recipe = F.ScalingType.BlockWise1x128
        if len(weights[0][1]) == len(weights[0][0]):
            recipe = row_recipe
            right = [(b.t(), column_major(s)) for b, s in weights]
        else:
            recipe = F.ScalingType.BlockWise128x128
            right = [(b.t(), F.pad(s, (0, -s.shape[1] % 4), value=1.0).t()) for b, s in weights]

        def run(call: int) -> Tensor:
            b, b_scale = right[call % len(right)]
            return F.scaled_mm(
                data, b, scale, row_recipe, b_scale, recipe, output_dtype=torch.bfloat16
            )

        return Contender(run, check)

    return guarded(build)


def scaled_mm(
    a: Scaled, weights: Sequence[Scaled], check: RowCheck, fast_accumulation: bool = False
) -> Contender:
    """One scale per row on both sides, or one per tensor."""
    per_tensor = weights[0][1].numel() == 1

    def laid_out(scale: Tensor, shape: tuple[int, int]) -> Tensor:
        return scale.flatten().clone().view(() if per_tensor else shape)

    scale = laid_out(a[1], (-1, 1))
    right = [(b.t(), laid_out(s, (1, -1))) for b, s in weights]

    def run(call: int) -> Tensor:
        b, b_scale = right[call % len(right)]
        return torch._scaled_mm(
            a[0], b, scale, b_scale, out_dtype=torch.bfloat16, use_fast_accum=fast_accumulation
        )

    return Contender(run, check)


def torch_route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    bias: Tensor | None = None,
    num_groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Routing as a model does it with torch operations."""
    scores = logits.softmax(-1) if scoring == "softmax" else logits.sigmoid()
    if bias is None:
        weights, ids = scores.topk(top_k)
    else:
        choice = (scores + bias).unflatten(-1, (num_groups, -1))
        group_scores = choice.topk(2).values.sum(-1)
        best = group_scores.topk(top_groups, sorted=False).indices
        dropped = torch.ones_like(group_scores, dtype=torch.bool).scatter_(1, best, False)
        ids = choice.masked_fill(dropped[..., None], -torch.inf).flatten(1).topk(top_k).indices
        weights = scores.gather(1, ids)
    weights = weights / weights.sum(-1, keepdim=True)
    return ids, weights if scale == 1.0 else weights * scale
