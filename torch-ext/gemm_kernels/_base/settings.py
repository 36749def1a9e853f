"""Process-wide settings."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from .._ops import ops
from . import modes


class _Unchanged:
    def __repr__(self) -> str:
        return "<unchanged>"


_UNCHANGED: Any = _Unchanged()


def changed(*changes: tuple[Callable[[Any], Any], object]) -> AbstractContextManager[Any]:
    """Makes each exchange now. Leaving the returned context puts the earlier values back."""
    undo = ExitStack()
    for exchange, value in changes:
        undo.callback(exchange, exchange(value))
    return undo


def configure(
    *, max_sms: int | None = _UNCHANGED, dependent_launch: bool = _UNCHANGED
) -> AbstractContextManager[Any]:
    """Changes settings for the whole process, at once. In a `with`, they are restored at its end.

    `max_sms` is the most SMs that a product occupies, or None for all. `dependent_launch` lets a
    kernel start while the one before it ends.
    """
    changes: list[tuple[Callable[[Any], Any], object]] = []
    if max_sms is not _UNCHANGED:
        if max_sms is not None:
            modes.require_count("max_sms", max_sms)
        changes.append((ops.exchange_max_sms, max_sms or 0))
    if dependent_launch is not _UNCHANGED:
        if not isinstance(dependent_launch, bool):
            raise TypeError(f"dependent_launch is {dependent_launch!r}, but must be True or False")
        changes.append((ops.exchange_dependent_launch, dependent_launch))
    return changed(*changes)
