"""Checks of a contender's result against float64, on a sample of its rows."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tests.support import reference
from tests.support.reference import Operand

BF16_TOLERANCE = 2.5e-3


def sample(count: int, size: int) -> list[int]:
    """Up to `size` evenly spread indices, the first and the last among them."""
    return sorted({i * (count - 1) // (size - 1) for i in range(size)}) if count else []


def require(error: float, tolerance: float) -> float:
    if not error <= tolerance:
        raise AssertionError(f"wrong result: relative error {error:.2e} is above {tolerance:.1e}")
    return error


@dataclass(frozen=True)
class RowCheck:
    rows: Sequence[int]
    expected: Tensor
    tolerance: float = BF16_TOLERANCE

    def error(self, result: Tensor) -> float:
        picked = result.flatten(0, -2)[list(self.rows)]
        return require(reference.relative_error(picked, self.expected), self.tolerance)

    def __call__(self, result: Tensor) -> float:
        error = self.error(result)
        result.fill_(torch.nan)  # or the next contender could inherit the memory, and the answer
        return error

    def moved(self, new_row: Callable[[int], int]) -> RowCheck:
        return RowCheck([new_row(row) for row in self.rows], self.expected, self.tolerance)


def _real_rows(a: Operand, rows: list[int]) -> Tensor:
    if isinstance(a, Tensor):
        return a[rows].double()
    data, scale = a
    picked = data.view(torch.uint8)[rows].view(data.dtype)
    return reference.real((picked, scale if scale.numel() == 1 else scale[rows]))


def dense_check(a: Operand, b: Operand, tolerance: float = BF16_TOLERANCE) -> RowCheck:
    rows = sample(len(a if isinstance(a, Tensor) else a[0]), 48)
    return RowCheck(rows, reference.gemm(_real_rows(a, rows), b), tolerance)


def grouped_check(a: Operand, b: Operand, counts: Sequence[int]) -> RowCheck:
    starts = [0, *itertools.accumulate(counts)]
    used = [group for group, count in enumerate(counts) if count]
    rows, expected = [], []
    for group in (used[i] for i in sample(len(used), 4)):
        own = [starts[group] + row for row in sample(counts[group], 8)]
        rows += own
        expected.append(reference.gemm(_real_rows(a, own), reference.member(b, group)))
    return RowCheck(rows, torch.cat(expected))
