"""What `convert_model` and `patch_model` share: which modules they look at, and their report."""

from __future__ import annotations

import fnmatch
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import MethodType
from typing import Any, NamedTuple

from torch import nn

WRAPPED = "its forward is wrapped or replaced, as tensor parallelism does"
SKIPPED = "named in skip"


class ModelReport(NamedTuple):
    """The names of the modules that were changed, and the reason for each that was left alone."""

    changed: list[str]
    left_alone: dict[str, str]

    def __str__(self) -> str:
        lines = [
            f"gemm-kernels changed {len(self.changed)} modules and left {len(self.left_alone)}"
        ]
        alike: dict[tuple[str, str], list[str]] = {}
        for name, reason in self.left_alone.items():
            alike.setdefault((re.sub(r"\b\d+\b", "*", name), reason), []).append(name)
        for (pattern, reason), names in alike.items():
            label = f"{pattern} ({len(names)})" if len(names) > 1 else names[0] or "the model"
            lines.append(f"  {label}: {reason}")
        return "\n".join(lines)


def with_progress(items: Sequence[Any], label: str, verbose: bool) -> Iterator[Any]:
    total, on_terminal = len(items), sys.stderr.isatty()
    for done, item in enumerate(items, 1):
        yield item
        if verbose and (on_terminal or 10 * done // total > 10 * (done - 1) // total):
            end = "\r" if on_terminal and done < total else "\n"
            print(f"{label}: {done} of {total} modules", end=end, file=sys.stderr, flush=True)


def modules_with_matrices(model: nn.Module) -> dict[str, Any]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model has type {type(model).__name__}, but must be a torch.nn.Module")
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear)
        or any(parameter.dim() > 1 for parameter in module.parameters(recurse=False))
    }


def is_within(name: str, pattern: str) -> bool:
    """Whether the pattern, with shell wildcards, matches a run of whole parts of the name."""
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")


def skipped_modules(model: nn.Module, skip: Iterable[str]) -> set[nn.Module]:
    named = list(model.named_modules(remove_duplicate=False))
    skipped = set()
    for pattern in [skip] if isinstance(skip, str) else skip:
        matches = {module for name, module in named if is_within(name, pattern)}
        if not matches:
            raise ValueError(f"skip holds {pattern!r}, which matches no module of the model")
        skipped |= matches
    return skipped


def tied_modules(model: nn.Module) -> set[nn.Module]:
    """Those that share a matrix with another module."""
    owned = [(m, id(p)) for m in model.modules() for p in m.parameters(False) if p.dim() > 1]
    owners = Counter(key for _, key in owned)
    return {module for module, key in owned if owners[key] > 1}


def _forward_slot(module: nn.Module) -> str:
    """accelerate wraps `forward` to move tensors between devices, and calls this attribute."""
    return "_old_forward" if "_hf_hook" in vars(module) else "forward"


def own_forward(module: nn.Module) -> Any:
    """The function that does the module's work, or None if a wrapper hides it."""
    return getattr(getattr(module, _forward_slot(module)), "__func__", None)


def set_forward(module: nn.Module, function: Callable[..., Any]) -> None:
    slot = _forward_slot(module)
    if slot == "forward" and function is type(module).forward:
        vars(module).pop(slot, None)
    else:
        setattr(module, slot, MethodType(function, module))
