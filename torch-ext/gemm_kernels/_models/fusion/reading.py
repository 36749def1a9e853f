"""Questions about modules that every part of a step asks."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ..state_space import has_our_forward

_PLAIN = (bool, int, float, str, type(None))


class UnfitError(Exception):
    """Says why a module is left alone."""


def transformers() -> Any:
    return sys.modules["transformers"]


def part(module: Any, *names: str) -> Any:
    """The first of these attributes that the module has."""
    for name in names:
        if (found := optional(module, name)) is not None:
            return found
    raise UnfitError(f"{type(module).__name__} has no {names[0]}")


def optional(module: Any, name: str, default: Any = None) -> Any:
    """Quicker than a `getattr` that fails."""
    fields = module.__dict__
    for holder in (fields["_modules"], fields["_parameters"], fields["_buffers"], fields):
        if name in holder:
            return holder[name]
    return default


def is_linear(module: nn.Module) -> bool:
    """Of any library, adapted or not."""
    return "in_features" in module.__dict__ and "out_features" in module.__dict__


def is_experts(module: nn.Module) -> bool:
    return "is_concatenated" in module.__dict__ or "interleaved" in module.__dict__


def is_watched(module: nn.Module) -> bool:
    """Whether more than its class's `forward` runs in a call, or ours in its place."""
    is_replaced = "forward" in module.__dict__ and not has_our_forward(module)
    if is_replaced or module._forward_pre_hooks or module._compiled_call_impl:
        return True
    # These stay after a call that returned hidden states, and do nothing in any other.
    idle = "transformers.utils.output_capturing"
    return any(getattr(hook, "__module__", "") != idle for hook in module._forward_hooks.values())


def is_ordinary(tensor: Tensor | None) -> bool:
    return tensor is None or (type(tensor) in (Tensor, nn.Parameter) and not tensor.is_meta)


def glue_of(module: nn.Module) -> Iterator[nn.Module]:
    """The module and those within it, but for linear layers, which a step may call as they are."""
    if not is_linear(module):
        yield module
        for child in module._modules.values():
            if child is not None:
                yield from glue_of(child)


def traits_of(module: nn.Module) -> tuple[Any, ...]:
    """What decides a module's formula, as opposed to its weights."""
    numbers = [item for item in module.__dict__.items() if type(item[1]) in _PLAIN]
    tensors = [name for name, tensor in module._parameters.items() if tensor is not None]
    return type(module), type(module).forward, *numbers, *module._modules, *tensors
