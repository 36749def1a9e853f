"""The one form of table: rows of results fall into cells, and a function words each cell."""

from __future__ import annotations

import re
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ..report import markdown_table
from ..results import OURS, Results, Row

Cell = Callable[[Sequence[Row]], str]

FAILED = "failed"
PEER_FAILED = "†"


def _span(values: Sequence[float | None], form: Callable[[float], str]) -> str:
    known = [value for value in values if value is not None]
    if not known:
        return FAILED
    text = " to ".join(dict.fromkeys(map(form, (min(known), max(known)))))
    return text + _shortfall(len(known), len(values))


def _shortfall(known: int, cases: int) -> str:
    return f" in {known} of {cases} cases" if known < cases else ""


def _marked(text: str, rows: Sequence[Row]) -> str:
    return text + PEER_FAILED * (text != FAILED and any(row.lacks_a_peer() for row in rows))


def _microseconds(value: float) -> str:
    return f"{value:,.1f}" if value < 1000 else f"{value:,.0f}"


def speed(rows: Sequence[Row], worst: bool = True) -> str:
    """The geometric mean, and the worst of several cases."""
    speeds = [value for row in rows if (value := row.speed()) is not None]
    if not speeds:
        return FAILED
    text = f"{statistics.geometric_mean(speeds):.2f}"
    if worst and len(speeds) > 1:
        text += f" ({min(speeds):.2f})"
    return _marked(text + _shortfall(len(speeds), len(rows)), rows)


def mean_speed(rows: Sequence[Row]) -> str:
    return speed(rows, worst=False)


def time(name: str = OURS) -> Cell:
    return lambda rows: _span([row.times().get(name) for row in rows], _microseconds)


def pair(rows: Sequence[Row]) -> str:
    """Our time and the fastest peer's."""
    theirs = _span([row.peer_time() for row in rows], _microseconds)
    return f"{time()(rows)} / {_marked(theirs, rows)}"


def tokens_per_second(name: str) -> Cell:
    def rate(row: Row) -> float | None:
        return 1e6 * row.size / took if (took := row.times().get(name)) else None

    return lambda rows: _span([rate(row) for row in rows], "{:,.0f}".format)


def fact(name: str, form: str = "{:.1f}", optional: bool = False) -> Cell:
    def cell(rows: Sequence[Row]) -> str:
        values = [float(row.facts[name]) if name in row.facts else None for row in rows]
        return "" if optional and not any(values) else _span(values, form.format)

    return cell


@dataclass(frozen=True)
class Part:
    """Puts the rows of some suites whose case matches into the cells that their titles name.

    Titles are format strings, of the row's `case`, `bucket` and `size` and the match's groups.
    """

    suites: str  # parted by spaces
    line: str
    columns: Mapping[str, Cell]
    match: str = ""

    def rows(self, results: Results) -> Iterator[tuple[Row, dict[str, object]]]:
        for name in self.suites.split():
            for row in results.suites[name].rows if name in results.suites else []:
                if found := re.match(self.match, row.case):
                    yield row, vars(row) | found.groupdict()


class Table:
    def __init__(self, corner: str, *parts: Part) -> None:
        self.corner, self.parts = corner, parts

    def devices(self, results: Results) -> set[str | None]:
        names = (name for part in self.parts for name in part.suites.split())
        return {results.suites[name].device for name in names if name in results.suites}

    def render(self, results: Results) -> str:
        """Lines and columns come in the order of their first rows."""
        cells: dict[tuple[str, str], tuple[Cell, list[Row]]] = {}
        for part in self.parts:
            for row, fields in part.rows(results):
                for column, cell in part.columns.items():
                    place = part.line.format_map(fields), column.format_map(fields)
                    cells.setdefault(place, (cell, []))[1].append(row)
        if not cells:
            return "Not recorded."
        texts = {place: cell(rows) for place, (cell, rows) in cells.items()}
        lines, columns = (dict.fromkeys(titles) for titles in zip(*cells, strict=True))
        body = [[line, *(texts.get((line, column), "") for column in columns)] for line in lines]
        table = "\n".join(markdown_table([[self.corner, *columns], *body]))
        for device in filter(None, self.devices(results)):
            table += f"\n\nOn one {device}."
        if PEER_FAILED in table:
            table += f"\n\n{PEER_FAILED} A peer failed at some setting, which may flatter us."
        return table
