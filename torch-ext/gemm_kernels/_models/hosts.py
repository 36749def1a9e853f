"""Teaches the libraries that handle a model about quantised modules.

They hold the model from above, where a module cannot reach them, so this takes effect for the whole
process. It waits for the first such module, and changes nothing for models that have none.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

import torch

from .._base import modes
from . import adapters
from .checkpoints import writer


def _broadcast_fp8_as_bytes(
    broadcast: Callable[..., None], group: Any, tensors: list[torch.Tensor], *arguments: Any
) -> None:
    """DDP starts with this broadcast, and gloo has no FP8 types."""
    narrow = (*modes.FP8_TYPES, torch.float8_e8m0fnu)
    broadcast(group, [t.view(torch.uint8) if t.dtype in narrow else t for t in tensors], *arguments)


# A module, the path of a function in it, and what is called in its place, with it as an argument.
_WRAPPERS: list[tuple[str, str, Callable[..., Any]]] = [
    ("torch.distributed", "_broadcast_coalesced", _broadcast_fp8_as_bytes),
    ("transformers.modeling_utils", "PreTrainedModel.save_pretrained", writer.save_pretrained),
    ("peft.tuners.lora.corda", "collect_eigens_for_layer", adapters.with_plain_weight),
]


@functools.cache
def wrap(module: str, path: str, wrapper: Callable[..., Any]) -> None:
    *owners, name = path.split(".")
    owner = functools.reduce(getattr, owners, importlib.import_module(module))
    if original := getattr(owner, name, None):

        @functools.wraps(original)
        def wrapped(*arguments: Any, **options: Any) -> Any:
            return wrapper(original, *arguments, **options)

        setattr(owner, name, wrapped)


@functools.cache
def _watch_for_adapters() -> None:
    torch.nn.modules.module.register_module_module_registration_hook(adapters.on_registration)


def prepare() -> None:
    _watch_for_adapters()
    for module, path, wrapper in _WRAPPERS:
        if module.partition(".")[0] in sys.modules:  # a Hub kernel brings in no other library
            wrap(module, path, wrapper)
