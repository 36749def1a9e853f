"""Dense FP8 products."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F

from ... import peers, shapes
from ...checks import dense_check
from ...operands import rotation_calls
from ...results import OURS, Row
from ...shapes import Dense, row_range
from ...timing import Contender
from ..base import Bench, Suite

# Fast accumulation keeps few bits; the peer is there to mark the ceiling, not to be accurate.
_FAST_ACCUMULATION_TOLERANCE = 0.15
_TORCH_BF16_TOLERANCE = 5e-3  # torch may add up the parts of a split K in bf16


def in_bf16(bench: Bench, shape: Dense) -> Contender:
    m, n, k = shape
    x, plain = bench.values((m, k), torch.bfloat16), bench.copies((n, k), torch.bfloat16)
    return Contender(
        lambda call: F.linear(x, plain[call % len(plain)]),
        dense_check(x, plain[0], _TORCH_BF16_TOLERANCE),
    )


def _context(bench: Bench, shape: Dense) -> dict[str, Contender]:
    m, n, k = shape
    a, weights = bench.activations(m, k, (None, None)), bench.weights(n, k, (None, None))
    check = dense_check(a, weights[0], _FAST_ACCUMULATION_TOLERANCE)
    return {
        "cuBLASLt tensor": peers.scaled_mm(a, weights, check, fast_accumulation=True),
        "bf16": in_bf16(bench, shape),
    }


def against_peers(
    bench: Bench, shape: Dense, *, context: bool = False, alone: bool = False
) -> Iterator[Row]:
    a, weights = bench.activations(shape.m, shape.k), bench.weights(shape.n, shape.k)
    check = dense_check(a, weights[0])
    contenders = {
        OURS: bench.gemm(a, weights, check),
        **peers.deep_gemm_dense(a, weights, check),
        "cuBLASLt block": peers.cublaslt_block(a, weights, check),
        **(_context(bench, shape) if context else {}),
    }
    unrelated = torch.zeros(256, device=bench.device).neg_ if alone else None
    outcomes = bench.race(contenders, rotation_calls(len(weights)), before=unrelated)
    yield Row(str(shape), row_range(shape.m), shape.m, outcomes, ["DeepGEMM", "cuBLASLt block"])


def portable(bench: Bench, shape: Dense) -> Iterator[Row]:
    a, weights = bench.activations(shape.m, shape.k), bench.weights(shape.n, shape.k)
    contenders = {
        OURS: bench.gemm(a, weights, dense_check(a, weights[0])),
        "bf16": in_bf16(bench, shape),
    }
    with bench.gk._tuning.forced("portable"):
        outcomes = bench.race(contenders, rotation_calls(len(weights)))
    yield Row(str(shape), row_range(shape.m), shape.m, outcomes, ["bf16"])


def _deep_gemm_products(shape: Dense) -> list[peers.DeepGemmProduct]:
    return [peers.DeepGemmProduct("dense", shape.n, shape.k, shape.m)]


def scales(bench: Bench, shape: Dense) -> Iterator[Row]:
    m, n, k = shape

    def row(kind: str, ours: Contender, name: str, peer: Contender) -> Row:
        outcomes = bench.race({OURS: ours, name: peer}, rotation_calls(len(weights)))
        return Row(f"{shape} {kind}", kind, m, outcomes, [name])

    for kind, block, name, peer in (
        ("per row", (1, None), "torch._scaled_mm", peers.scaled_mm),
        ("per tensor", (None, None), "torch._scaled_mm", peers.scaled_mm),
        ("1x128 on both sides", (1, 128), "cuBLASLt block", peers.cublaslt_block),
    ):
        a, weights = bench.activations(m, k, block), bench.weights(n, k, block)
        check = dense_check(a, weights[0])
        yield row(kind, bench.gemm(a, weights, check), name, peer(a, weights, check))

    a = bench.activations(m, k)
    narrow = [(data, scale.bfloat16()) for data, scale in bench.weights(n, k)]
    weights = [(data, scale.float()) for data, scale in narrow]
    check = dense_check(a, weights[0])
    usual = bench.gemm(a, weights, check)
    row_major = bench.gemm((a[0], a[1].contiguous()), weights, check)
    yield row("row-major activation scales", row_major, "usual scales", usual)
    yield row("bf16 weight scales", bench.gemm(a, narrow, check), "usual scales", usual)


def invariant(bench: Bench, shape: Dense) -> Iterator[Row]:
    a, weights = bench.activations(shape.m, shape.k), bench.weights(shape.n, shape.k)
    check = dense_check(a, weights[0])
    contenders = {
        OURS: bench.gemm(a, weights, check, batch_invariant=True),
        "default": bench.gemm(a, weights, check),
    }
    outcomes = bench.race(contenders, rotation_calls(len(weights)))
    yield Row(str(shape), row_range(shape.m), shape.m, outcomes, ["default"])


SUITES = {
    "dense": Suite(
        "`gemm` with 1x128 and 128x128 scales on DeepSeek-V3's layers, against the faster of "
        "DeepGEMM and cuBLASLt's block-scaled product.",
        shapes.DENSE,
        partial(against_peers, context=True),
        _deep_gemm_products,
    ),
    "models": Suite(
        "The same product on layers of Llama, Qwen and Mistral.",
        shapes.MODELS,
        against_peers,
        _deep_gemm_products,
    ),
    "alone": Suite(
        "Each product after a small unrelated kernel, whose time is subtracted, so that no "
        "product overlaps the one before it.",
        shapes.DENSE,
        partial(against_peers, alone=True),
        _deep_gemm_products,
    ),
    "scales": Suite(
        "Other scales. `torch._scaled_mm` runs without fast accumulation; the usual scales are "
        "fp32, with the strides that `quantize` gives.",
        shapes.dense_shapes((1, 64, 512, 4096), [(2112, 7168), (24576, 1536), (7168, 2048)]),
        scales,
    ),
    "invariant": Suite("`batch_invariant=True` against the default.", shapes.DENSE, invariant),
    "portable": Suite(
        "FP8 `gemm` on the portable kernels, against bf16 in torch.",
        shapes.dense_shapes((1, 16, 64, 512, 4096), shapes.FORMAT_LAYERS),
        portable,
    ),
}
