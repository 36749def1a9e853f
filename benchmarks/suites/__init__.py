"""Every suite by its name, in the order of the report."""

from __future__ import annotations

from typing import Any

from . import dense, einsum, experts, formats, fused, overheads, plain, training
from .base import Suite

SUITES: dict[str, Suite[Any]] = (
    dense.SUITES
    | overheads.SUITES
    | plain.SUITES
    | formats.SUITES
    | experts.SUITES
    | fused.SUITES
    | einsum.SUITES
    | training.SUITES
)
