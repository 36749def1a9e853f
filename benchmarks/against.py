"""Turns any suite into a race of two builds of the package, with no other contender."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .results import OTHER_BUILD, OURS, Row
from .suites.base import Bench, Suite
from .timing import Contender, Outcome

_ROUNDS = 21  # a difference of 2% is to be told from noise


def against(other: Any, suite: Suite[Any]) -> Suite[Any]:
    description = f"The package against another build of it, on the cases of: {suite.description}"
    return Suite(description, suite.cases, functools.partial(_rows, other, suite))


def _diverted(bench: Bench, package: Any, enter: Callable[..., None]) -> Bench:
    """A bench on the same weights that hands the package's contender over instead of racing."""

    def race(contenders: Mapping[str, Contender], calls: int, **options: Any) -> dict[str, Outcome]:
        enter(contenders[OURS], calls, **options)
        return {name: Outcome() for name in contenders}

    diverted = copy.copy(bench)
    vars(diverted).update(gk=package, race=race)
    return diverted


def _rows(other: Any, suite: Suite[Any], bench: Bench, case: Any) -> Iterator[Row]:
    """Runs the case once for each build, as neither takes the other's classes. One run advances
    inside the other's race, so that whatever both have set up is still in force."""
    ours: list[Contender] = []
    outcomes: list[dict[str, Outcome]] = []

    def enter_ours(contender: Contender, calls: int, **options: Any) -> None:
        ours.append(contender)
        next(their_rows)

    def enter_theirs(contender: Contender, calls: int, **options: Any) -> None:
        outcomes.append(
            bench.race({OURS: ours.pop(), OTHER_BUILD: contender}, calls, _ROUNDS, **options)
        )

    their_rows = iter(suite.run(_diverted(bench, other, enter_theirs), case))
    for row in suite.run(_diverted(bench, bench.gk, enter_ours), case):
        yield dataclasses.replace(row, outcomes=outcomes.pop(), peers=[OTHER_BUILD], work=1.0)
