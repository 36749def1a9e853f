"""Every suite by its name, in the order of the report."""

from __future__ import annotations

from typing import Any

from . import attention, gemm, moe, prefill, quantize, sampling
from .base import Suite

SUITES: dict[str, Suite[Any]] = (
    quantize.SUITES | gemm.SUITES | moe.SUITES | attention.SUITES | prefill.SUITES | sampling.SUITES
)
