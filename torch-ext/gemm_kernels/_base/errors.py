"""Gives the binding's errors their Python classes. Torch delivers each as a RuntimeError."""

from __future__ import annotations

import re

import torch


class UnsupportedError(NotImplementedError, ValueError):
    """Arguments that this GPU or this build cannot serve, though another could."""


_CLASSES: dict[str, type[Exception]] = {
    "ValueError": ValueError,
    "TypeError": TypeError,
    "NotImplementedError": NotImplementedError,
    "UnsupportedError": UnsupportedError,
    "OutOfMemoryError": torch.OutOfMemoryError,
    "RuntimeError": RuntimeError,
}
_SCHEMA_MISMATCH = (
    r"Expected a value of type '(.+?)' for argument '(\w+)' but instead found type '(.+?)'"
)
_NO_MEMORY = "DefaultCPUAllocator|Storage size calculation overflowed"
_WANTED = {"Tensor": "a tensor", "Optional[Tensor]": "a tensor or None", "float": "a number"}


def translated(error: RuntimeError) -> Exception:
    """The exception that `error` stands for, which may be `error` itself."""
    label, _, message = str(error).partition(": ")
    if label in _CLASSES:
        return _CLASSES[label](message)
    if re.search(_NO_MEMORY, str(error)):
        return torch.OutOfMemoryError(f"out of memory: {error}")
    mismatch = re.search(_SCHEMA_MISMATCH, str(error))
    if mismatch is None:
        return error
    wanted, name, found = mismatch.groups()
    name = re.sub(r"(?<!^input)_scale$", ".scale", name)
    return TypeError(f"{name} has type {found}, but must be {_WANTED.get(wanted, wanted)}")
