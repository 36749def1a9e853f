"""Every suite by its name, in the order of the report."""

from __future__ import annotations

from typing import Any

from . import attention, gemm, indexer, mamba, mhc, moe, prefill, quantize, sampling, sparse, tensor
from .base import Suite

SUITES: dict[str, Suite[Any]] = {
    name: suite
    for family in (
        quantize,
        gemm,
        sparse,
        moe,
        attention,
        prefill,
        sampling,
        indexer,
        mhc,
        mamba,
        tensor,
    )
    for name, suite in family.SUITES.items()
}
