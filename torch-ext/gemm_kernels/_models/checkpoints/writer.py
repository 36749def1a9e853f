"""Makes `save_pretrained` write each format in a layout that also loads without this package."""

from __future__ import annotations

import contextlib
import inspect
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..._quantize.packed import Packed
from .. import matrices, parallel, pretrained, saving
from ..base import QuantizedModule, frozen, is_scale, own_tensors
from ..packed import PackedModule
from . import converted, transfer
from .files import stacked
from .layers import layers_of
from .methods import method_of
from .places import Places
from .plan import Target, Transfer, plan

State = dict[str, Tensor]


def _tensors_of(name: str, module: Any, state: State) -> State:
    keys = {own: f"{name}.{own}" for own in own_tensors(module)}
    tensors = {own: parallel.whole(state[key]) for own, key in keys.items() if key in state}
    # Offloading leaves the scales on the GPU.
    device = next((tensors[own].device for own in module.MATRICES if own in tensors), None)
    return {own: tensor.to(device) for own, tensor in tensors.items()}


def _matrix(target: Target, state: State) -> Packed:
    matrix: Packed = target.module.matrix(target.matrix, _tensors_of(*target[:2], state))
    return matrix


def _has_the_same_terms(first: Packed, second: Packed) -> bool:
    pair = [matrices.compacted(matrix, "scale", "global_scale") for matrix in (first, second)]
    fields = ([getattr(matrix, field) for matrix in pair] for field in (*matrices.TERMS, "order"))
    return all(
        a is b or (a is not None and b is not None and matrices.have_equal_bits(a, b))
        for a, b in fields
    )


def _as_loaded(each: Transfer, state: State, kept: State, places: Places) -> State:
    weights = [_matrix(target, state) for target in each.targets]
    entries = transfer.written(each, weights, kept)
    batches = transfer.fetch(
        each, lambda keys, to: stacked([entries[k] for k in keys], to), weights[0].data.device
    )
    input_scale = transfer.input_scale(batches)
    for target, weight, read in zip(
        each.targets, weights, transfer.quantised_matrices(each, batches)
    ):
        own = state.get(f"{target.name}.activation_scale")
        if not _has_the_same_terms(weight, read) or (own is not None and own.cpu() != input_scale):
            raise ValueError(
                f"{target.key} has other scales or zero points than the checkpoint that it was "
                "loaded from can hold; call dequantize_model, and convert_model if you wish"
            )
    key = each.sources[0].layer.keys.get("bias")
    if key is not None and key not in kept and not places.is_known(key):
        biases = [state.pop(f"{target.name}.{target.bias}") for target in each.targets]
        entries |= transfer.written_biases(each, biases)
    return entries


def _loaded_entries(
    model: Any, origin: dict[str, Any], state: State
) -> tuple[list[Transfer], State, Any]:
    method, places = method_of(origin["settings"]), Places(model, saving.conversions(model))
    intact, plain = [], []
    entries: State = {}
    for each in plan(model, places, layers_of(origin["headers"]), method, is_whole=False):
        if all(isinstance(t.module, PackedModule) and t.key in state for t in each.targets):
            intact.append(each)
            entries |= _as_loaded(each, state, origin["kept"], places)
        elif not each.is_plain():
            plain += [source.layer.stem for source in each.sources]
            plain += [target.name for target in each.targets]
    if not intact:
        return [], {}, None
    entries |= {
        key: tensor for key, tensor in origin["kept"].items() if key not in origin["headers"]
    }
    return intact, entries, method.excepting(dict.fromkeys(plain)) if plain else method.settings


def _converted_entries(model: Any, state: State) -> tuple[list[Transfer], State, Any]:
    transfers, settings = converted.layout_of(model)
    entries: State = {}
    for each in transfers:
        if each.targets[0].key in state:
            weight = _matrix(each.targets[0], state)
            entries |= transfer.written(each, [weight], converted.companions(each, weight))
    return transfers, entries, settings


def _plain_entries(model: Any, state: State, written: set[str]) -> State:
    """All but the `written` modules' matrices, under the architecture's names on disk."""
    state, shared = dict(state), {}  # a shared module's weight stays shared
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, QuantizedModule):
            tensors = _tensors_of(name, module, state)
            for own in tensors:
                if is_scale(own) or own in module.MATRICES:
                    del state[f"{name}.{own}"]
                if own in module.MATRICES and name not in written:
                    if (module, own) not in shared:
                        shared[module, own] = saving.plain_weight(module, own, tensors)
                    state[f"{name}.{own}"] = shared[module, own]
    modeling: Any = sys.modules["transformers.modeling_utils"]
    ignored = model._keys_to_ignore_on_save or ()
    state = {key: tensor for key, tensor in state.items() if key not in ignored}
    state = modeling.remove_tied_weights_from_state_dict(state, model)
    with contextlib.ExitStack() as changes:
        changes.enter_context(
            saving.attributes(model, _weight_conversions=saving.conversions(model))
        )
        for (module, own), weight in shared.items():  # some steps look at the model's shapes
            parameters = {**module._parameters, own: frozen(weight)}
            changes.enter_context(saving.attributes(module, _parameters=parameters))
        reverted: State = modeling.revert_weight_conversion(model, state)
    return reverted


def _whole_state(model: Any, given: State | None) -> State:
    """With the tensors that are offloaded, which transformers would look for under new names."""
    state = dict(model.state_dict() if given is None else given)
    modeling: Any = sys.modules["transformers.modeling_utils"]
    tied = model.all_tied_weights_keys
    for key in [key for key, tensor in state.items() if tensor.is_meta]:
        state[key] = modeling.load_offloaded_parameter(model, key)
    return {
        key: tensor for key, tensor in state.items() if not (key in tied and _is_tied(model, key))
    }


def _is_tied(model: Any, key: str) -> bool:
    """Offloading unties what it hands back."""
    pair = [model.get_parameter_or_buffer(k) for k in (key, model.all_tied_weights_keys[key])]
    return bool(pair[0].is_meta or pair[1].is_meta)


def _require_ours(model: Any) -> None:
    for name, module in model.named_modules():
        if not isinstance(module, QuantizedModule) and pretrained.holds_codes(module):
            raise ValueError(f"no checkpoint can hold {name}, which another library quantised")


def _save(save: Callable[..., Any], model: Any, call: inspect.BoundArguments) -> Any:
    _require_ours(model)
    state, origin = (
        _whole_state(model, call.arguments.get("state_dict")),
        vars(model).get(pretrained.ORIGIN),
    )
    with torch.no_grad(), torch.device("cpu"):
        transfers, entries, settings = (
            _loaded_entries(model, origin, state) if origin else _converted_entries(model, state)
        )
        written = {target.name for each in transfers for target in each.targets}
        call.arguments["state_dict"] = _plain_entries(model, state, written) | entries
    call.arguments["save_original_format"] = False  # the names are those on disk already
    is_as_loaded = origin and settings is origin["settings"]
    in_config = (origin["in_config"] if is_as_loaded and origin else None) or settings
    with saving.attributes(model.config, quantization_config=in_config or saving.ABSENT):
        result = save(*call.args, **call.kwargs)
    method = method_of(settings) if settings else None
    is_main = call.arguments.get("is_main_process", True) and model.should_save_on_this_rank(True)
    if method and method.SIDECAR and is_main:
        text = json.dumps(method.as_sidecar(settings), indent=2)
        Path(call.arguments["save_directory"], method.SIDECAR).write_text(text + "\n")
    return result


def save_pretrained(save: Callable[..., Any], model: Any, *arguments: Any, **options: Any) -> Any:
    if getattr(model, "_hf_peft_config_loaded", False):  # only adapters are saved
        return save(model, *arguments, **options)
    modules = {n: m for n, m in model.named_modules() if isinstance(m, QuantizedModule)}
    if split := [name for name, module in modules.items() if module.shards]:
        raise ValueError(
            f"{split[0]} is quantised in parts, one on each rank; save a model that was loaded "
            "without tensor or expert parallelism, or call dequantize_model first"
        )
    if pretrained.ORIGIN in vars(model) or any(
        isinstance(m, PackedModule) for m in modules.values()
    ):
        return _save(save, model, inspect.signature(save).bind(model, *arguments, **options))
    return saving.save_pretrained(save, model, *arguments, **options)
