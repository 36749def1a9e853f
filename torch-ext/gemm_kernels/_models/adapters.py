"""Lets peft's layers, which read and write their base layer's weight, work on quantised ones.

While such a layer runs, the module lends it a plain weight. What it changed is then rounded back to
block-scaled FP8. Coarser formats would lose a fine-tune, so their modules become plain.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from .base import QuantizedModule
from .fp8 import FP8Module, scale_name
from .override import Override
from .plain import Removed, make_plain, restore

# An initialiser moves a part of the weight into the adapter. The rounding error grows with what is
# left, and beyond this multiple of the weight it would spoil the model.
_LARGEST_RESIDUAL = 4
# By the id of each module that a merge made plain. The merged layers keep the entries alive.
_MADE_PLAIN: weakref.WeakValueDictionary[int, Removed] = weakref.WeakValueDictionary()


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
            raise ValueError(
                "modules_to_save holds quantised experts, which must be plain to train"
            )
        if modules:
            vars(parent)["update"] = Override(parent, run_adapter_method, "update")


def serve_existing(model: nn.Module) -> None:
    """For adapters that were there before their base layers were quantised."""
    for layer in filter(is_adapter_layer, model.modules()):
        if isinstance(base_layer(layer), QuantizedModule):
            _override_methods(layer)
            _lend_during_forward(layer)


def _override_methods(layer: nn.Module) -> None:
    names = ["update_layer", "_move_adapter_to_device_of_base_layer", "merge", "unmerge"]
    if hasattr(layer, "parameter_name"):  # it takes its sizes from the shape of the codes
        names += ["_get_in_out_features"]
    vars(layer).update({name: Override(layer, run_adapter_method, name) for name in names})


def run_adapter_method(layer: Any, method: str, *arguments: Any, **options: Any) -> Any:
    around: dict[str, Callable[..., Any]] = {
        "update_layer": _initialise,
        "merge": _merge,
        "unmerge": _unmerge,
        "update": _copy_for_training,
    }
    _follow_layout(layer)
    return around.get(method, _read)(layer, method, *arguments, **options)


def _follow_layout(layer: Any) -> None:
    """Quantised experts are never transposed, but peft notes only once whether a module is."""
    swaps = not getattr(base_layer(layer), "is_transposed", False)
    has_adapter = hasattr(base_layer(layer), "is_transposed") and getattr(layer, "lora_A", None)
    if has_adapter and getattr(layer, "_did_swap_in_out_features", swaps) != swaps:
        layer._did_swap_in_out_features = swaps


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


def _changed_weights(layer: Any, method: str, *arguments: Any, **options: Any) -> dict[str, Any]:
    """Calls a method that may write the weights, and gives those that it changed."""
    module, names = base_layer(layer), _adapted_matrices(layer)
    with _lent(module, names):
        getattr(type(layer), method)(layer, *arguments, **options)
        weights = {name: getattr(module, name).detach() for name in names}
    return {
        name: new
        for name, new in weights.items()
        if not new.is_meta and not torch.equal(new, module.plain_weight(name))
    }


def _write(module: Any, weights: dict[str, Any], largest_growth: float = float("inf")) -> None:
    if weights and not isinstance(module, FP8Module):
        make_plain(module, weights)
        return
    for name, new in weights.items():
        old = module.plain_weight(name)
        size, old_size = (torch.linalg.vector_norm(w.float()) for w in (new, old))
        if not size.isfinite() or size > largest_growth * old_size:
            raise ValueError(
                f"the adapter makes {name} {size / old_size:.3g} times as large, which FP8 "
                "cannot hold without loss; add it before convert_model, or scale it down"
            )
        module.add_to(name, new - old)


def _initialise(layer: Any, method: str, *arguments: Any, **options: Any) -> None:
    changed = _changed_weights(layer, method, *arguments, **options)
    _write(base_layer(layer), changed, _LARGEST_RESIDUAL)
    _lend_during_forward(layer)


def _merge(layer: Any, method: str, *arguments: Any, **options: Any) -> None:
    """Training may merge at every step, so the layer keeps what unmerging gives back."""
    module, was_merged = base_layer(layer), layer.merged
    changed = _changed_weights(layer, method, *arguments, **options)
    if isinstance(module, FP8Module):
        if not was_merged:
            layer.unmerged_weights = {
                name: (
                    module.codes(name).detach().clone(),
                    getattr(module, scale_name(name)).clone(),
                )
                for name in changed
            }
        _write(module, changed)
        return
    # Each matrix of the experts has a layer of its own, and the first makes both plain.
    removed = make_plain(module, changed) if changed else _MADE_PLAIN.get(id(module))
    if removed is not None and layer.merged and "removed_by_merging" not in vars(layer):
        _MADE_PLAIN[id(module)] = layer.removed_by_merging = removed
        removed.holders += 1


def _unmerge(layer: Any, method: str) -> None:
    module, changed = base_layer(layer), _changed_weights(layer, method)
    originals = vars(layer).pop("unmerged_weights", {})
    _write(module, {name: new for name, new in changed.items() if name not in originals})
    for name, stored in originals.items():
        module.store(name, *stored)
    if removed := vars(layer).pop("removed_by_merging", None):
        removed.holders -= 1
        if not removed.holders:
            restore(module, removed)


def _lend_during_forward(layer: Any) -> None:
    """Plain LoRA only calls its base layer. DoRA, LoRA on experts and others read the weight."""
    kind = type(layer).__module__, type(layer).__name__
    is_plain_lora = kind == ("peft.tuners.lora.layer", "Linear") and not layer.lora_variant
    if not is_plain_lora and lend_weights not in layer._forward_pre_hooks.values():
        layer.register_forward_pre_hook(lend_weights)
        layer.register_forward_hook(take_weights_back, always_call=True)


def lend_weights(layer: Any, inputs: Any) -> None:
    _follow_layout(layer)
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
