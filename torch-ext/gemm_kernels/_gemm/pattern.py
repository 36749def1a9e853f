"""Reads an einsum pattern as one batched product: [G, M, K] with [G, N, K] gives [G, M, N]."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple, NoReturn

from .._base.calls import constant_when_compiled

Axes = tuple[int, ...]


class Side(NamedTuple):
    """An operand's axes by name, and those that merge into its batch, its rows and K."""

    names: tuple[str, ...]
    batch: Axes
    rows: Axes
    depth: Axes


class Contraction(NamedTuple):
    a: Side
    b: Side
    order: Axes  # of the result's axes, among those of the batch, of a's rows and of b's rows
    rows_first: bool  # the result names a's rows before the batch


def _refuse(pattern: str, reason: str) -> NoReturn:
    raise ValueError(f"pattern is {pattern!r}, but {reason}")


def _parse(pattern: str, part: str) -> list[str]:
    from einops import EinopsError
    from einops.parsing import ParsedExpression

    try:
        expression = ParsedExpression(part, allow_underscore=True, allow_duplicates=True)
    except EinopsError as error:
        _refuse(pattern, f"einops cannot read {part.strip()!r}: {error}")
    names = []
    for entry in expression.composition:
        if "(" in part or not (isinstance(entry, str) or [*map(type, entry)] == [str]):
            _refuse(pattern, "each axis must be one name, with no parentheses or numbers")
        names.append("..." if isinstance(entry, str) else entry[0])
    for name in names:
        if names.count(name) > 1:
            _refuse(pattern, f"{part.strip()!r} repeats {name!r}, and a product takes no diagonal")
    return names


def _spelled_out(names: list[str], hidden: int) -> list[str]:
    """Numbers the axes of an ellipsis from the right, which is how two of them line up."""
    if "..." not in names:
        return names
    at = names.index("...")
    return [*names[:at], *[f"...[{i}]" for i in range(-hidden, 0)], *names[at + 1 :]]


def _hidden_axes(pattern: str, operand: str, names: list[str], rank: int) -> int:
    named = len(names) - names.count("...")
    if rank < named or (rank > named and "..." not in names):
        _refuse(pattern, f"it names {named} axes of {operand}, which has {rank}")
    return rank - named


@functools.lru_cache(maxsize=1024)
def _read(pattern: str, a_rank: int, b_rank: int) -> Contraction:
    given, arrow, wanted = pattern.partition("->")
    if not arrow or given.count(",") != 1 or "->" in wanted:
        _refuse(pattern, "must name two operands and a result, as in 'm k, n k -> m n'")
    a, b, out = (_parse(pattern, part) for part in (*given.split(","), wanted))
    if "..." in out and "..." not in a + b:
        _refuse(pattern, "the result has '...', and neither operand does")
    hidden = _hidden_axes(pattern, "a", a, a_rank), _hidden_axes(pattern, "b", b, b_rank)
    a, b, out = map(_spelled_out, (a, b, out), (*hidden, max(hidden)))
    for name in a + b + out:
        if (a + b + out).count(name) > 1:
            continue
        if name in out:
            _refuse(pattern, f"neither operand has the result's axis {name!r}")
        _refuse(pattern, f"it sums {name!r} within one operand; do that before the product")

    # Shared axes go in b's order, so that weights are the last thing to need a copy.
    batch = [name for name in b if name in a and name in out]
    depth = [name for name in b if name not in out]
    rows, cols = [name for name in a if name not in b], [name for name in b if name not in a]

    def side(names: list[str], own: list[str]) -> Side:
        return Side(tuple(names), *[tuple(map(names.index, axes)) for axes in (batch, own, depth)])

    order = tuple(map((batch + rows + cols).index, out))
    rows_first = bool(batch and rows) and out.index(rows[0]) < out.index(batch[0])
    return Contraction(side(a, rows), side(b, cols), order, rows_first)


@constant_when_compiled
def _as_tuples(pattern: str, a_rank: int, b_rank: int) -> Any:
    a, b, *rest = _read(pattern, a_rank, b_rank)
    return (tuple(a), tuple(b), *rest)


def read_pattern(pattern: str, a_rank: int, b_rank: int) -> Contraction:
    if not isinstance(pattern, str):
        raise TypeError(
            f"pattern has type {type(pattern).__name__}, but must be a str, after the two operands"
        )
    a, b, *rest = _as_tuples(pattern, a_rank, b_rank)
    return Contraction(Side(*a), Side(*b), *rest)
