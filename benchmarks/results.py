"""What a run measured, as it is saved."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .timing import Outcome

OURS = "gemm-kernels"
OTHER_BUILD = "other build"
SMOKE_NOTE = "A smoke run: the times mean nothing."


@dataclass
class Row:
    case: str
    bucket: str  # rows of one bucket are summarised together
    size: int  # rows or tokens, for the plot
    outcomes: dict[str, Outcome]
    peers: list[str]  # the contenders that `speed` is measured against; the others give context
    work: float = 1.0  # ours over the peers', where the two differ
    facts: dict[str, float | str] = field(default_factory=dict)

    def times(self) -> dict[str, float | None]:
        """Of each contender at its best setting; None if it failed at all of them."""
        settings: dict[str, list[float]] = {}
        for name, outcome in self.outcomes.items():
            times = settings.setdefault(name.partition("/")[0], [])
            if outcome.microseconds is not None:
                times.append(outcome.microseconds)
        return {name: min(times, default=None) for name, times in settings.items()}

    def peer_time(self) -> float | None:
        times = self.times()
        return min((time for name in self.peers if (time := times[name]) is not None), default=None)

    def speed(self) -> float | None:
        ours, peer = self.times()[OURS], self.peer_time() or 0.0
        return self.work * peer / ours if ours is not None and ours > 0 and peer > 0 else None

    def lacks_a_peer(self) -> bool:
        failed = (name for name, outcome in self.outcomes.items() if outcome.failure)
        return any(name.partition("/")[0] in self.peers for name in failed)


@dataclass
class SuiteResult:
    description: str
    rows: list[Row] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)  # of whole cases
    seconds: float = 0.0
    beside_warm_up: bool = False
    device: str | None = None  # if it is not that of the other suites
    runs: int = 1  # each time is the median of so many

    def ours_failed(self) -> bool:
        outcomes = (item for row in self.rows for item in row.outcomes.items())
        return bool(self.failures) or any(
            outcome.failure and name.startswith(OURS) for name, outcome in outcomes
        )


def _short(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {
        name: float(f"{value:.5g}") if isinstance(value, float) else value
        for name, value in fields
        if value is not None
    }


@dataclass
class Results:
    device: str
    versions: dict[str, str]
    notes: list[str] = field(default_factory=list)
    suites: dict[str, SuiteResult] = field(default_factory=dict)

    def update(self, later: Results) -> None:
        if later.device != self.device:
            raise ValueError(f"cannot merge results from {self.device} and {later.device}")
        self.suites |= later.suites
        self.versions |= later.versions
        self.notes = list(dict.fromkeys(self.notes + later.notes))

    def save(self, path: Path) -> None:
        """Small enough to keep in the repository, with a line for each row."""
        text = json.dumps(dataclasses.asdict(self, dict_factory=_short), separators=(",", ":"))
        path.write_text(text.replace('{"case":', '\n{"case":') + "\n")

    @classmethod
    def load(cls, path: Path) -> Results:
        saved = json.loads(path.read_text())
        for name, suite in saved["suites"].items():
            for row in suite["rows"]:
                row["outcomes"] = {key: Outcome(**value) for key, value in row["outcomes"].items()}
            suite["rows"] = [Row(**row) for row in suite["rows"]]
            saved["suites"][name] = SuiteResult(**suite)
        return cls(**saved)
