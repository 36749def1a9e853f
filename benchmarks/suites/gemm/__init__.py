"""The suites of products: dense, grouped, and on every format."""

from __future__ import annotations

from typing import Any

from ..base import Suite
from . import dense, einsum, four_bit, grouped, integers, overheads, plain, training

SUITES: dict[str, Suite[Any]] = (
    dense.SUITES
    | overheads.SUITES
    | plain.SUITES
    | integers.SUITES
    | four_bit.SUITES
    | grouped.SUITES
    | einsum.SUITES
    | training.SUITES
)
