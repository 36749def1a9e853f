"""The record of a sweep: for each product, the time of every plan that was tried."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

_DERIVED = re.compile(r" (?:blocks|slots|band|prefetch|stages)=\d+")


def choice_of(plan: str) -> str:
    """A plan's text without the settings that follow from the others."""
    return _DERIVED.sub("", plan)


class Request(NamedTuple):
    """An e4m3 product with block scales, as the planner sees it."""

    m: int  # of all groups together
    n: int  # of one half, if gated
    k: int
    groups: int = 0
    gated: bool = False


@dataclass
class Timed:
    case: str
    request: Request
    pick: str
    times: dict[str, float]  # microseconds, by choice

    def regret(self) -> float:
        return self.times[self.pick] / min(self.times.values()) - 1


@dataclass
class Sweep:
    device: str
    sms: int
    products: list[Timed] = field(default_factory=list)

    def save(self, path: Path) -> None:
        """JSON lines. The first lists the choices, and each product's line gives their numbers."""
        choices = sorted({choice for product in self.products for choice in product.times})
        number = {choice: index for index, choice in enumerate(choices)}
        lines: list[object] = [{"device": self.device, "sms": self.sms, "choices": choices}]
        for product in self.products:
            times = {number[choice]: round(time, 2) for choice, time in product.times.items()}
            lines.append([product.case, product.request, number[product.pick], times])
        path.write_text("".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines))

    @classmethod
    def load(cls, path: Path) -> Sweep:
        head, *lines = map(json.loads, path.read_text().splitlines())
        sweep, choices = cls(head["device"], head["sms"]), head["choices"]
        for case, request, pick, times in lines:
            named = {choices[int(number)]: time for number, time in times.items()}
            sweep.products.append(Timed(case, Request(*request), choices[pick], named))
        return sweep
