"""What a suite is, and what it gets to work with."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from tests.support.reference import Block, Operand, Scaled

from ..checks import RowCheck
from ..operands import COLD_BYTES, Operands
from ..peers import DeepGemmProduct
from ..results import Row
from ..timing import ROUNDS, Contender, Outcome, in_turn, race

Case = TypeVar("Case")


class Bench(Operands):
    def __init__(
        self, package: Any, device: str = "cuda", smoke: bool = False, runs: int = 1
    ) -> None:
        super().__init__(device, 100_000 if smoke else COLD_BYTES)
        self.gk = package
        self.smoke = smoke
        self.runs = runs

    def activations(self, m: int, k: int, block: Block = (1, 128)) -> Scaled:
        """With the scales' strides that the package's own quantiser gives them."""
        data, scale = self.gk.quantize(self.values((m, k), torch.bfloat16), block=block)
        return data, scale

    def gemm(
        self, a: Operand, weights: Sequence[Operand], check: RowCheck, **options: Any
    ) -> Contender:
        return Contender(in_turn(weights, lambda b: self.gk.gemm(a, b, **options)), check)

    def race(
        self, contenders: Mapping[str, Contender], calls: int, rounds: int = ROUNDS, **options: Any
    ) -> dict[str, Outcome]:
        calls, rounds = (2, 1) if self.smoke else (calls, rounds)
        return race(contenders, calls, rounds=rounds, runs=self.runs, device=self.device, **options)


def _no_products(case: object) -> Iterable[DeepGemmProduct]:
    return ()


@dataclass(frozen=True)
class Suite(Generic[Case]):
    description: str
    cases: Sequence[Case]  # each prints as its name, and has a `shrunk()` for smoke runs
    run: Callable[[Bench, Case], Iterable[Row]]
    deep_gemm_products: Callable[[Case], Iterable[DeepGemmProduct]] = _no_products
    needs_idle_host: bool = False

    @property
    def waits_for_warm_up(self) -> bool:
        return self.needs_idle_host or self.deep_gemm_products is not _no_products
