"""Whole MoE layers and their routing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tests.support import reference
from tests.support.reference import E4M3, Scaled

from .. import peers, shapes
from ..checks import RowCheck, grouped_check, require, sample
from ..peers import GROUP_LAYOUTS, DeepGemmProduct
from ..peers_humming import REQUANTISED_TOLERANCE, humming_experts, humming_grouped
from ..results import OURS, Row
from ..shapes import Moe
from ..timing import DENSE_CALLS, GROUPED_CALLS, Contender, Run
from .base import Bench, Suite
from .gemm.grouped import grouped_work

_MOE_TOLERANCE = 1e-2
_CHECKED_TOKENS = 8


def _expert_shapes(case: Moe) -> list[tuple[int, int, int]]:
    return [(case.experts, 2 * case.inner, case.hidden), (case.experts, case.hidden, case.inner)]


def moe_call(bench: Bench, case: Moe) -> tuple[tuple[Any, ...], Callable[[Tensor], float]]:
    """The arguments of `moe`, and the check of its result."""
    gate_up, down = (bench.scaled(data) for data in bench.pooled(_expert_shapes(case), E4M3))
    ids = case.expert_ids().to(bench.device)
    weights = bench.values(ids.shape, torch.float32).softmax(-1)
    rows = sample(case.tokens, _CHECKED_TOKENS)
    # One inner value that rounds the other way can move a lone token's result by over 1%. So a
    # short batch is checked together with further draws of its tokens.
    x, *others = bench.values(
        (_CHECKED_TOKENS // len(rows), case.tokens, case.hidden), torch.bfloat16
    )
    draws = torch.cat([draw[rows] for draw in (x, *others)])
    repeated = rows * (1 + len(others))
    expected = reference.moe(draws, gate_up, down, ids[repeated], weights[repeated])

    def check(result: Tensor) -> float:
        further = [bench.gk.moe(draw, gate_up, down, ids, weights) for draw in others]
        picked = torch.cat([each[rows] for each in (result, *further)])
        result.fill_(torch.nan)  # or the next contender could inherit the memory, and the answer
        return require(reference.relative_error(picked, expected), _MOE_TOLERANCE)

    return (x, gate_up, down, ids, weights), check


def _layer(bench: Bench, case: Moe) -> tuple[Contender, tuple[Scaled, ...]]:
    arguments, check = moe_call(bench, case)
    return Contender(lambda call: bench.gk.moe(*arguments), check), arguments[1:3]


def moe(bench: Bench, case: Moe, peer: str = "DeepGEMM") -> Iterator[Row]:
    ours, experts = _layer(bench, case)
    counts = case.counts()
    grouped = {"DeepGEMM": peers.deep_gemm_grouped, "Humming": humming_grouped}[peer]
    products = grouped([grouped_work(bench, b, counts) for b in experts], counts)
    outcomes = bench.race({OURS: ours, **products}, GROUPED_CALLS, before=bench.l2_flush())
    tokens = "1 to 1,024 tokens" if case.tokens <= 1024 else f"{case.tokens:,} tokens"
    yield Row(str(case), f"{tokens}, {case.routing}", case.tokens, outcomes, [peer])


def _moe_products(case: Moe) -> list[DeepGemmProduct]:
    counts = case.counts()
    sizes = _expert_shapes(case)
    return [
        DeepGemmProduct.grouped(kind, n, k, counts) for kind in GROUP_LAYOUTS for _, n, k in sizes
    ]


@functools.lru_cache(1)
def _mxfp4_experts(bench: Bench, layer: Moe) -> tuple[list[Any], list[Tensor], Callable[..., Run]]:
    sizes = _expert_shapes(layer)
    packed = [
        bench.gk.quantize_packed(bench.values(size, torch.bfloat16) / size[-1] ** 0.5, "mxfp4")
        for size in sizes
    ]
    plain = [bench.gk.dequantize(each) for each in packed]
    return packed, plain, humming_experts(plain, "mxfp4")


def _clamped_gate(gate: Tensor, up: Tensor) -> Tensor:
    gate = gate.clamp(max=7)
    return gate * (1.702 * gate).sigmoid() * (up.clamp(-7, 7) + 1)


def moe_mxfp4(bench: Bench, case: Moe) -> Iterator[Row]:
    packed, plain, humming = _mxfp4_experts(bench, case._replace(tokens=0))
    x, ids = (
        bench.values((case.tokens, case.hidden), torch.bfloat16),
        case.expert_ids().to(bench.device),
    )
    weights, counts = bench.values(ids.shape, torch.float32).softmax(-1), case.counts()
    first_bias, second_bias = (bench.values(each.shape[:2], torch.bfloat16) for each in plain)
    terms: dict[str, Any] = {
        "interleaved": True,
        "gate_up_bias": first_bias,
        "down_bias": second_bias,
    }
    gate = bench.gk.GatedActivation(alpha=1.702, gate_limit=7.0, up_limit=7.0, up_offset=1.0)
    rows = sample(case.tokens, _CHECKED_TOKENS)
    expected = reference.moe(
        x[rows], plain[0], plain[1], ids[rows], weights[rows], gated=_clamped_gate, **terms
    )

    def check_products(results: list[tuple[Tensor, Tensor]]) -> float:
        pairs = zip(results, plain, strict=True)
        checks = [(grouped_check(a, b, counts), result) for (a, result), b in pairs]
        return max(replace(check, tolerance=REQUANTISED_TOLERANCE)(out) for check, out in checks)

    contenders = {
        OURS: Contender(
            lambda call: bench.gk.moe(x, *packed, ids, weights, activation=gate, **terms),
            RowCheck(rows, expected, _MOE_TOLERANCE),
        ),
        "Humming": Contender(humming(counts), check_products),
    }
    outcomes = bench.race(contenders, GROUPED_CALLS, before=bench.l2_flush())
    yield Row(str(case), case.model, case.tokens, outcomes, ["Humming"])


def moe_inner(bench: Bench, case: Moe) -> Iterator[Row]:
    ragged, whole = case.inner - 64, case.inner
    contenders = {
        OURS: _layer(bench, case._replace(inner=ragged))[0],
        "whole blocks": _layer(bench, case)[0],
    }
    outcomes = bench.race(contenders, GROUPED_CALLS, before=bench.l2_flush())
    name = f"{case.model} inner={ragged} against {whole}"
    yield Row(name, name, case.tokens, outcomes, ["whole blocks"], work=ragged / whole)


def _peak_bytes(contender: Contender) -> int:
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    contender.run(0)
    return torch.cuda.max_memory_allocated() - held


def moe_growth(bench: Bench, case: Moe) -> Iterator[Row]:
    many, few = _layer(bench, case._replace(tokens=10 * case.tokens))[0], _layer(bench, case)[0]
    outcomes = bench.race({OURS: many, "a tenth": few}, GROUPED_CALLS, before=bench.l2_flush())
    name = f"{case.model} tokens={10 * case.tokens}"
    row = Row(name, name, 10 * case.tokens, outcomes, ["a tenth"], work=10.0)
    if (speed := row.speed()) is not None:
        row.facts["Time, times"] = 10 / speed
        if bench.device == "cuda":
            peak = _peak_bytes(many)
            row.facts |= {"Memory, times": peak / _peak_bytes(few), "Memory, GB": peak / 1e9}
    yield row


class Gate(NamedTuple):
    model: str
    tokens: int

    def __str__(self) -> str:
        return f"{self.model} tokens={self.tokens}"

    def shrunk(self) -> Gate:
        return Gate(self.model, 5)


def route(bench: Bench, case: Gate) -> Iterator[Row]:
    experts = 128
    options: dict[str, Any] = {}
    if case.model == "deepseek-v3":
        experts = 256
        options = {"scoring": "sigmoid", "num_groups": 8, "top_groups": 4, "scale": 2.5}
        options["bias"] = 0.1 * bench.values([experts], torch.float32)
    logits = bench.values((case.tokens, experts), torch.float32)
    rows = sample(case.tokens, 16)
    ids, weights = reference.route(logits[rows], 8, **options)

    def check(result: tuple[Tensor, Tensor]) -> float:
        if not torch.equal(result[0][rows].long(), ids):
            raise AssertionError("wrong result: other experts were chosen")
        return require(reference.relative_error(result[1][rows], weights), 1e-5)

    contenders = {
        OURS: Contender(lambda call: bench.gk.route(logits, 8, **options), check),
        "torch": Contender(lambda call: peers.torch_route(logits, 8, **options), check),
    }
    yield Row(
        str(case), case.model, case.tokens, bench.race(contenders, 2 * DENSE_CALLS), ["torch"]
    )


SUITES: dict[str, Suite[Any]] = {
    "moe": Suite(
        "The whole `moe` layer from bf16 tokens, against DeepGEMM's two products alone in their "
        "better layout. L2 is flushed before each call, and the flush's time is subtracted.",
        shapes.MOE,
        moe,
        _moe_products,
    ),
    "moe-humming": Suite(
        "The whole `moe` layer against Humming's two FP8 products alone, on rows that are sorted "
        "and quantised beforehand. It gets the better of its two layouts of scales and of its two "
        "launch modes. L2 is flushed as for `moe`.",
        shapes.MOE,
        functools.partial(moe, peer="Humming"),
    ),
    "moe-mxfp4": Suite(
        "gpt-oss's whole expert layer in MXFP4, with its biases and gate, against Humming's two "
        "products alone. L2 is flushed as for `moe`.",
        [
            shapes.GPT_OSS._replace(tokens=tokens)
            for tokens in (1, 4, 16, 64, 256, 1024, 2048, 8192)
        ],
        moe_mxfp4,
    ),
    "moe-inner": Suite(
        "`moe` at 16 tokens with an inner size that 128 does not divide. Its speed is its share of "
        "the weight bandwidth that the next multiple of 128 reaches.",
        [shapes.QWEN3._replace(inner=256), shapes.GLM_AIR._replace(inner=768)],
        moe_inner,
    ),
    "moe-growth": Suite(
        "`moe` against itself on a tenth of the tokens. Memory is the result and the scratch.",
        [layer._replace(tokens=8192) for layer in (shapes.QWEN3, shapes.DEEPSEEK_TP8)],
        moe_growth,
    ),
    "route": Suite(
        "`route` against the same routing as torch operations.",
        [Gate(model, size) for model in ("deepseek-v3", "qwen3-30b-a3b") for size in shapes.TOKENS],
        route,
    ),
}
