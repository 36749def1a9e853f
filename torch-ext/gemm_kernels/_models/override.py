"""Replaces a method of one object."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any


class Override:
    """Calls `function(owner, *leading, ...)`.

    Unlike a bound method it is pickled as what it is, and does not keep its owner alive.
    """

    def __init__(self, owner: object, function: Callable[..., Any], *leading: object) -> None:
        self.owner, self.function, self.leading = weakref.ref(owner), function, leading

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.function(self.owner(), *self.leading, *arguments, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.owner(), self.function, *self.leading)
