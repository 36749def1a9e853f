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

WRAPPED = "its forward is wrapped or replaced"
SKIPPED = "named in skip"


class ModelReport(NamedTuple):
    """The names of the modules that were changed, and the reason for each that was left alone."""

    changed: list[str]
    left_alone: dict[str, str]

    def __str__(self) -> str:
        count = f"gemm-kernels changed {len(self.changed)} modules and left {len(self.left_alone)}"
        return f"{count}\n{reasons(self.left_alone)}".rstrip()


def reasons(by_module: dict[str, str]) -> str:
    """A line for each kind of module."""
    lines = []
    alike: dict[tuple[str, str], list[str]] = {}
    for name, reason in by_module.items():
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
    return {name: module for name, module in model.named_modules() if has_matrix(module)}


def has_matrix(module: nn.Module) -> bool:
    own = module.parameters(recurse=False)
    return isinstance(module, nn.Linear) or any(parameter.dim() > 1 for parameter in own)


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
    tied = {module for module, key in owned if owners[key] > 1}
    # While transformers loads a model, it has only a list of what it will tie.
    pairs = getattr(model, "all_tied_weights_keys", None) or {}
    names = {key.rpartition(".")[0] for key in (*pairs, *pairs.values()) if "bias" not in key}
    return tied | {module for name, module in model.named_modules() if name in names}


def forward_slot(module: nn.Module) -> str:
    """accelerate wraps `forward` to move tensors between devices, and calls this attribute."""
    return "_old_forward" if "_hf_hook" in vars(module) else "forward"


def _holders(module: nn.Module, wrapper: Any) -> Iterator[tuple[Any, str]]:
    if not str(getattr(wrapper, "__module__", "")).startswith("transformers.distributed"):
        return
    cells = [(cell, "cell_contents") for cell in getattr(wrapper, "__closure__", None) or ()]
    for holder, name in cells or [(wrapper, name) for name in vars(wrapper)]:
        if getattr(held := getattr(holder, name), "__self__", None) is module:
            yield holder, name
        else:
            yield from _holders(module, held)


def _wrapped_forwards(module: nn.Module) -> list[tuple[Any, str]]:
    """The places in which the wrappers of transformers' parallelism hold the module's forward."""
    return list(_holders(module, getattr(module, forward_slot(module))))


def is_parallel(module: nn.Module) -> bool:
    return bool(_wrapped_forwards(module))


def is_managed(module: nn.Module) -> bool:
    """Whether accelerate or FSDP brings its weights in for each call."""
    is_offloaded = "_hf_hook" in vars(module) and any(p.is_meta for p in module.parameters())
    return is_offloaded or "_is_fsdp_managed_module" in vars(module)


def own_forward(module: nn.Module) -> Any:
    """The function that does the module's work, or None if a wrapper hides it."""
    places = _wrapped_forwards(module) or [(module, forward_slot(module))]
    return getattr(getattr(*places[0]), "__func__", None)


def set_forward(module: nn.Module, function: Callable[..., Any]) -> None:
    slot = forward_slot(module)
    if places := _wrapped_forwards(module):
        for place in places:
            setattr(*place, MethodType(function, module))
    elif slot == "forward" and function is type(module).forward:
        vars(module).pop(slot, None)
    else:
        setattr(module, slot, MethodType(function, module))
