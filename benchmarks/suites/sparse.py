"""Products with 2:4 sparse weights."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tests.support.reference import E4M3

from .. import shapes
from ..checks import RowCheck, dense_check, sample
from ..operands import rotation_calls
from ..results import OURS, Row
from ..shapes import Dense
from ..timing import Contender
from .base import Bench, Suite

_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp8": E4M3, "int8": torch.int8}
_DENSE, _CUSPARSELT = "dense", "cuSPARSELt"
_LEAST_ROWS = 16  # that cuSPARSELt takes


def _values(bench: Bench, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
    if dtype != torch.int8:
        return bench.values(shape, dtype)
    return (30 * bench.values(shape, torch.float32)).clamp(-127, 127).to(dtype)


def _cusparselt(a: Tensor, weights: list[Tensor], check: Any) -> Contender:
    """Its input is padded and its weights compressed beforehand. Its result stays transposed."""
    padded = a.new_zeros(len(a) + -len(a) % _LEAST_ROWS, a.shape[1])
    padded[: len(a)] = a
    dtype = {E4M3: torch.bfloat16, torch.int8: torch.int32}.get(a.dtype)
    compressed: list[Tensor] = []

    def run(call: int) -> Tensor:
        if not compressed:  # in the first, untimed call, where a failure is recorded
            compressed.extend(torch._cslt_compress(weight) for weight in weights)
        weight = compressed[call % len(compressed)]
        return torch._cslt_sparse_mm(weight, padded.t(), out_dtype=dtype).t()[: len(a)]

    return Contender(run, check)


def sparse(bench: Bench, shape: Dense) -> Iterator[Row]:
    gk, (m, n, k) = bench.gk, shape
    for name, dtype in _TYPES.items():
        a = _values(bench, (m, k), dtype)
        weight = gk.sparsify_24(_values(bench, (n, k), dtype), prune=True)
        whole = gk.dequantize(weight, torch.float32).to(dtype)
        check: Any = dense_check(a, whole)
        if dtype == torch.int8:
            rows = sample(m, 48)
            check = RowCheck(rows, a[rows].double() @ whole.double().t(), tolerance=0.0).error
        ours = [
            gk.Sparse24(kept, weight.indices.clone()) for kept in bench.cold_copies(weight.data)
        ]
        wholes = [whole.clone() for _ in ours]
        contenders = {
            OURS: bench.gemm(a, ours, check),
            _DENSE: bench.gemm(a, wholes, check),
        }
        if bench.device == "cuda":
            contenders[_CUSPARSELT] = _cusparselt(a, wholes, check)
        outcomes = bench.race(contenders, rotation_calls(len(ours)))
        yield Row(f"{shape} {name}", name, m, outcomes, [_DENSE])


SUITES: dict[str, Suite[Any]] = {
    "sparse": Suite(
        "`gemm` with a 2:4 sparse weight, against our dense product of the same type, and beside "
        "torch's cuSPARSELt with its default algorithm. FP8 and int8 have no scales.",
        shapes.dense_shapes([1, 16, 4096], shapes.FORMAT_LAYERS),
        sparse,
    ),
}
