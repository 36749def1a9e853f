"""Choosing what a test runs."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

import torch

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def get_arch_major() -> int:
    """Of the current GPU's compute capability; 0 without a GPU."""
    return torch.cuda.get_device_capability()[0] if torch.cuda.is_available() else 0


def test_filter(condition: Callable[[], object]) -> Decorator:
    """The decorated function runs only when `condition()` holds."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def filtered(*arguments: Any, **keywords: Any) -> Any:
            if condition():
                return function(*arguments, **keywords)
            print(f"{function.__name__} is skipped: its condition does not hold\n")
            return None

        return filtered

    return decorate


test_filter.__test__ = False  # type: ignore[attr-defined]  # or pytest collects it


def ignore_env(name: str, condition: Callable[[], object]) -> Decorator:
    """When `condition()` holds, the decorated function runs without that environment variable."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def shielded(*arguments: Any, **keywords: Any) -> Any:
            hidden = os.environ.pop(name, None) if condition() else None
            try:
                return function(*arguments, **keywords)
            finally:
                if hidden is not None:
                    os.environ[name] = hidden

        return shielded

    return decorate
