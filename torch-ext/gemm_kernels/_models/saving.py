"""Makes `save_pretrained` write a block-scaled FP8 checkpoint that every reader loads rightly."""

from __future__ import annotations

import contextlib
import copy
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from . import pretrained
from .base import QuantizedModule
from .fp8 import FP8Module, scale_name
from .layout import Layout, choose_layout, rearranging_steps
from .parallel import whole
from .scales import grid_of, regridded

ABSENT = object()


@contextlib.contextmanager
def attributes(owner: object, **values: object) -> Iterator[None]:
    fields = vars(owner)
    before = {name: fields[name] for name in values if name in fields}
    for name, value in values.items():
        fields[name] = value
        if value is ABSENT:
            del fields[name]
    try:
        yield
    finally:
        for name in values:
            fields.pop(name, None)
        fields.update(before)


def plain_weight(module: QuantizedModule, matrix: str, tensors: dict[str, Tensor]) -> Tensor:
    if module.plain_is_transposed is None:
        raise ValueError(
            "these experts were pickled without their plain layout; convert a fresh model, "
            "load this one's state_dict into it, and save that"
        )
    weight = module.plain_weight(matrix, tensors).cpu()  # all of them may not fit on the GPU
    return weight.mT.contiguous() if module.plain_is_transposed else weight


def unstacked(model: Any, stackers: list[Any], key: str, stack: Tensor) -> dict[str, Tensor]:
    """One matrix for each expert, under the names of the model's public checkpoints."""
    loading: Any = sys.modules["transformers.core_model_loading"]
    with attributes(model, _weight_conversions=stackers):
        matrices: dict[str, Tensor] = loading.revert_weight_conversion(model, {key: stack})
    return matrices


def _fp8_entries(
    model: Any, layout: Layout, module: Any, key: str, stored: tuple[Tensor, Tensor]
) -> dict[str, Tensor]:
    codes, scale = stored
    if layout.block_size is not None:
        blocks = module.in_blocks(key.rpartition(".")[2], codes, scale)
        scale = regridded(blocks.scale, blocks.data.shape, module.block_size, layout.block_size)
        scale = scale.flatten(1, -2) if codes.dim() == 3 else scale
    if isinstance(module, nn.Linear):
        return {key: codes, scale_name(key): scale}
    entries = unstacked(model, layout.stackers, key, codes.cpu())
    for name, part in unstacked(model, layout.stackers, key, scale.cpu()).items():
        # Some releases of transformers squeeze every axis of size 1 as they split.
        entries[scale_name(name)] = part.reshape(grid_of(entries[name].shape, layout.block_size))
    return entries


def _written(
    model: Any, layout: Layout, modules: dict[str, Any], state: dict[str, Tensor]
) -> dict[str, Tensor]:
    state = dict(state)
    plain: dict[tuple[nn.Module, str], Tensor] = {}  # a shared module's weight stays shared
    for name, module in modules.items():
        for matrix in module.MATRICES:
            key = f"{name}.{matrix}"
            if key not in state:
                continue
            stored = whole(state.pop(key)), whole(state.pop(scale_name(key)))
            if name in layout.quantised:
                state |= _fp8_entries(model, layout, module, key, stored)
                continue
            if (module, matrix) not in plain:
                tensors = dict(zip((matrix, scale_name(matrix)), stored))
                plain[module, matrix] = plain_weight(module, matrix, tensors)
            state[key] = plain[module, matrix]
            state.pop(f"{name}.activation_scale", None)
    return state


def conversions(model: Any) -> list[Any]:
    """The steps of loading that saving undoes."""
    used = getattr(model, "_weight_conversions", None)
    if used is None:  # the model was not loaded from a checkpoint
        used = [s for s in pretrained.loading_steps(model) if type(s).__name__ != "PrefixChange"]
    plain = {tuple(step.target_patterns): step for step in rearranging_steps(model)}
    steps = []
    for step in used:
        if any(hasattr(each, "hf_quantizer") for each in getattr(step, "operations", ())):
            step = plain.get(tuple(step.target_patterns))  # or it would quantise on its own
        # The loader of FP8 checkpoints would take a key with this part for a weight's scale.
        if step and not any(re.search(r"\.scale\b", source) for source in step.source_patterns):
            steps.append(step)
    return steps


def _config_fields(model: Any, layout: Layout) -> dict[str, Any]:
    if not layout.quantised:
        return {"quantization_config": ABSENT, pretrained.DEQUANTISED: True}
    settings = pretrained.settings_for(model, layout.block_size, layout.quantised)
    return {"quantization_config": settings, pretrained.DEQUANTISED: ABSENT}


def _built_in_fp8(model: Any) -> set[str]:
    """A user's class may make its FP8 modules itself, and then loads them as they are."""
    if type(model).__module__.startswith("transformers."):
        return set()
    try:
        with torch.device("meta"):
            fresh = type(model)(copy.deepcopy(model.config))
    except TypeError:  # it takes more than a config
        return set()
    return {name for name, module in fresh.named_modules() if isinstance(module, FP8Module)}


def _replacements(model: Any) -> dict[str, Any]:
    """FP8 modules where loading builds plain ones. transformers fetches offloaded ones itself."""
    is_fp8 = pretrained.current_settings(model).get("quant_method") == "fp8"
    modules = {
        name: module
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, FP8Module)
        and (module.replaces_plain or is_fp8)
        and not (hasattr(module, "_hf_hook") and getattr(module, module.MATRICES[0]).is_meta)
    }
    own = _built_in_fp8(model) if modules else ()
    return {name: module for name, module in modules.items() if name not in own}


def save_pretrained(save: Callable[..., Any], model: Any, *arguments: Any, **options: Any) -> Any:
    modules = _replacements(model)
    if not modules or getattr(model, "_hf_peft_config_loaded", False):  # only adapters are saved
        return save(model, *arguments, **options)
    if method := pretrained.other_method(model):
        raise ValueError(f"no checkpoint can hold FP8 modules beside those of {method}")
    layout = choose_layout(model, modules)
    call = inspect.signature(save).bind(model, *arguments, **options)
    state = call.arguments.get("state_dict")
    state = model.state_dict() if state is None else state
    call.arguments["state_dict"] = _written(model, layout, modules, state)
    # With its quantiser in sight, transformers would drop the given state dict.
    hidden = attributes(model, hf_quantizer=None, _weight_conversions=conversions(model))
    with hidden, attributes(model.config, **_config_fields(model, layout)):
        return save(*call.args, **call.kwargs)
