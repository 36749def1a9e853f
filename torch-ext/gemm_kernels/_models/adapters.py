"""Lets peft's layers, which read and write their base layer's weight, work on FP8 modules.

While such a layer runs, the module lends it a plain weight. What it changed is then rounded back.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from .base import QuantizedModule, is_scale, own_tensors, scale_name
from .override import Override

# An initialiser moves a part of the weight into the adapter. The rounding error grows with what is
# left, and beyond this multiple of the weight it would spoil the model.
_LARGEST_RESIDUAL = 4


def is_adapter_layer(module: nn.Module) -> bool:
    return hasattr(type(module), "get_base_layer")


def base_layer(module: Any) -> Any:
    return module.get_base_layer() if is_adapter_layer(module) else module


def on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Torch calls this whenever a module becomes another's child."""
    if name == "base_layer" and child is not None and is_adapter_layer(parent):
        if isinstance(base_layer(child), QuantizedModule):
            _override_methods(parent)
    elif name == "original_module" and child is not None and hasattr(type(parent), "update"):
        modules = [module for module in child.modules() if isinstance(module, QuantizedModule)]
        if not all(isinstance(module, nn.Linear) for module in modules):
            raise ValueError("modules_to_save holds FP8 experts; name them in skip to train them")
        if modules:
            vars(parent)["update"] = Override(parent, run_adapter_method, "update")


def serve_existing(model: nn.Module) -> None:
    """For adapters that were there before their base layers became FP8 modules."""
    for layer in filter(is_adapter_layer, model.modules()):
        if isinstance(base_layer(layer), QuantizedModule):
            _override_methods(layer)
            _lend_during_forward(layer)


def _override_methods(layer: nn.Module) -> None:
    names = ("update_layer", "_move_adapter_to_device_of_base_layer", "merge", "unmerge")
    vars(layer).update({name: Override(layer, run_adapter_method, name) for name in names})


def run_adapter_method(layer: Any, method: str, *arguments: Any, **options: Any) -> Any:
    around: dict[str, Callable[..., Any]] = {
        "update_layer": _initialise,
        "merge": _merge,
        "unmerge": _unmerge,
        "update": _copy_for_training,
    }
    return around.get(method, _read)(layer, method, *arguments, **options)


def _adapted_matrices(layer: Any) -> list[str]:
    names = getattr(base_layer(layer), "MATRICES", ())
    return [name for name in names if name == getattr(layer, "parameter_name", name)]


@contextlib.contextmanager
def _lent(module: QuantizedModule, names: Sequence[str]) -> Iterator[None]:
    with contextlib.ExitStack() as loans:
        for name in names:
            if module.lend(name):
                loans.callback(module.take_back, name)
        yield


def with_plain_weight(function: Callable[..., Any], module: Any, *arguments: Any) -> Any:
    with _lent(module, module.MATRICES if isinstance(module, QuantizedModule) else ()):
        return function(module, *arguments)


def _read(layer: Any, method: str, *arguments: Any, **options: Any) -> Any:
    with _lent(base_layer(layer), _adapted_matrices(layer)):
        return getattr(type(layer), method)(layer, *arguments, **options)


@contextlib.contextmanager
def _writable(layer: Any, largest_growth: float = float("inf")) -> Iterator[None]:
    module, names = base_layer(layer), _adapted_matrices(layer)
    with _lent(module, names):
        yield
        for name in names:
            new, old = getattr(module, name).detach(), module.plain_weight(name)
            if new.is_meta or torch.equal(new, old):
                continue
            size, old_size = (torch.linalg.vector_norm(w.float()) for w in (new, old))
            if not size.isfinite() or size > largest_growth * old_size:
                raise ValueError(
                    f"the adapter makes {name} {size / old_size:.3g} times as large, which FP8 "
                    "cannot hold without loss; add it before convert_model, or scale it down"
                )
            module.add_to(name, new - old)


def _initialise(layer: Any, method: str, *arguments: Any, **options: Any) -> Any:
    with _writable(layer, _LARGEST_RESIDUAL):
        result = _read(layer, method, *arguments, **options)
    _lend_during_forward(layer)
    return result


def _merge(layer: Any, method: str, *arguments: Any, **options: Any) -> None:
    module = base_layer(layer)
    if not layer.merged:  # rounding cannot be undone, and training may merge at every step
        layer.unmerged_weights = {
            name: (module.codes(name).detach().clone(), getattr(module, scale_name(name)).clone())
            for name in _adapted_matrices(layer)
        }
    with _writable(layer):
        _read(layer, method, *arguments, **options)


def _unmerge(layer: Any, method: str) -> None:
    originals = vars(layer).pop("unmerged_weights", {})
    with _writable(layer):
        _read(layer, method)
        for name, stored in originals.items():
            base_layer(layer).store(name, *stored)


def _lend_during_forward(layer: Any) -> None:
    """Plain LoRA only calls its base layer. DoRA, LoRA on experts and others read the weight."""
    kind = type(layer).__module__, type(layer).__name__
    is_plain_lora = kind == ("peft.tuners.lora.layer", "Linear") and not layer.lora_variant
    if not is_plain_lora and lend_weights not in layer._forward_pre_hooks.values():
        layer.register_forward_pre_hook(lend_weights)
        layer.register_forward_hook(take_weights_back, always_call=True)


def lend_weights(layer: Any, inputs: Any) -> None:
    for name in _adapted_matrices(layer):
        base_layer(layer).lend(name)


def take_weights_back(layer: Any, inputs: Any, output: Any) -> None:
    for name in _adapted_matrices(layer):
        base_layer(layer).take_back(name)


def _copy_for_training(wrapper: Any, method: str, *arguments: Any, **options: Any) -> None:
    """`modules_to_save` trains a copy of a module, which must then be a plain one."""
    getattr(type(wrapper), method)(wrapper, *arguments, **options)
    for adapter, copied in getattr(wrapper, "modules_to_save", {}).items():
        for module in copied.modules():
            if isinstance(module, QuantizedModule):
                make_plain(module, trainable=adapter == wrapper.active_adapter)


def make_plain(module: Any, trainable: bool) -> None:
    """Turns an `FP8Linear` into an `nn.Linear` with the same values."""
    weight = module.plain_weight("weight")
    for name in filter(is_scale, own_tensors(module)):
        delattr(module, name)
    module.__class__ = nn.Linear
    module.weight = nn.Parameter(weight, requires_grad=trainable)
