"""Chooses the block size of a checkpoint, and the modules that can be FP8 in it.

Most readers take the block from the config. When transformers dequantises, it takes the weight's
size over the number of scales. Both are right only if the block divides the size, or exceeds it.
"""

from __future__ import annotations

import copy
import sys
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import nn

from . import gates, pretrained
from .base import QuantizedModule
from .fp8 import scale_name
from .scales import BLOCK_SIZES, BlockSize

# So much may be written plain for the sake of larger blocks, which other kernels prefer.
_PLAIN_SHARE = 1 / 16
_STACKING = {"MergeModulelist", "Concatenate"}


class Layout(NamedTuple):
    block_size: BlockSize
    quantised: set[str]  # the names of the modules that are written in FP8
    stackers: list[Any]  # transformers' steps that stack experts as it loads them


def is_stacking(step: Any) -> bool:
    kinds = [type(operation).__name__ for operation in step.operations]
    return (
        kinds[0] == "MergeModulelist"
        and _STACKING.issuperset(kinds)
        and all(source.endswith(".weight") for source in step.source_patterns)
    )


def rearranging_steps(model: Any) -> list[Any]:
    return [step for step in pretrained.loading_steps(model) if hasattr(step, "operations")]


def _splits_weights(step: Any) -> bool:
    """transformers then loads no FP8 checkpoint of the architecture, whatever it holds."""
    return len(step.target_patterns) > 1 and step.source_patterns[0].endswith("weight")


def _renames_a_scale(model: Any) -> bool:
    """The loader of FP8 takes any `.scale` for a weight's, unless the model has that very key."""
    if model.config.model_type.startswith("inkling2"):  # the one exception that it makes
        return False
    renamings = _undone_renamings(model)
    keys = [key for key in model.state_dict() if key.endswith(".scale")]
    on_disk = (pretrained.renamed(key, renamings) for key in keys)
    return any(name != key and name.endswith(".scale") for name, key in zip(on_disk, keys))


def _undone_renamings(model: Any) -> list[Any]:
    steps = reversed(pretrained.loading_steps(model))
    return [step.reverse_transform() for step in steps if not hasattr(step, "operations")]


def _loads_as_the_same_experts(model: Any, module: Any, settings: dict[str, Any]) -> bool:
    """transformers builds its FP8 experts from the config, and knows only some kinds."""
    if module.interleaved or module.plain_is_transposed or module.down_proj_bias is not None:
        return False
    transformers: Any = sys.modules["transformers"]
    holder: Any = nn.ModuleDict({"layer": nn.ModuleDict({"experts": copy.copy(module)})})
    holder.config = model.config
    options = transformers.FineGrainedFP8Config(**settings)
    try:
        transformers.integrations.replace_with_fp8_linear(holder, quantization_config=options)
    except (AttributeError, KeyError, TypeError):  # the config lacks what it looks for
        return False
    theirs = holder.layer.experts
    return all(
        getattr(theirs, name).shape == getattr(module, name).shape for name in module.MATRICES
    ) and gates.applies(theirs, module.activation)


def _loadable(model: Any, modules: dict[str, Any], steps: list[Any]) -> dict[str, Any]:
    """The modules that transformers would load rightly, whether or not it dequantises."""
    settings = pretrained.current_settings(model)
    reversed_steps = [(step.reverse_transform(), is_stacking(step)) for step in steps]
    renamings = _undone_renamings(model)
    kept_plain = getattr(model, "_keep_in_fp32_modules", None) or ()
    uses = Counter(modules.values())

    def is_loadable(name: str, module: Any) -> bool:
        if uses[module] > 1 or any(pretrained.may_match(entry, name) for entry in kept_plain):
            return False
        if not _size(module):  # transformers would divide by the number of its scales
            return False
        if "weight" in name:  # transformers takes the first such word of a key for its last part
            return False
        is_static = getattr(module, "activation_scale", None) is not None
        if is_static != (settings.get("activation_scheme") == "static"):
            return False
        is_linear = isinstance(module, nn.Linear)
        for matrix in module.MATRICES:
            is_exponent = getattr(module, scale_name(matrix)).element_size() == 1
            if settings.get("scale_fmt") == "ue8m0" and not is_exponent:
                return False
            # A step that does more than stack would rearrange the codes without their scales.
            key = f"{name}.{matrix}"
            if pretrained.renamed(scale_name(key), renamings) != scale_name(
                pretrained.renamed(key, renamings)
            ):
                return False
            met = [stacks for step, stacks in reversed_steps if step.rename_source_key(key)[1]]
            if met[:1] != ([] if is_linear else [True]):
                return False
        return module.code_dtype == torch.float8_e4m3fn and (
            is_linear
            or (name.endswith(".experts") and _loads_as_the_same_experts(model, module, settings))
        )

    return {name: module for name, module in modules.items() if is_loadable(name, module)}


def _fits(module: Any, block_size: BlockSize) -> bool:
    """Whether each of these blocks lies in one of the module's, and every reader finds it."""
    if block_size is None:
        return module.block_size is None
    if isinstance(module, nn.Linear):
        shapes = [tuple(module.weight.shape)]
    else:
        _, hidden, inner = module.down_proj.shape
        shapes = [(inner, hidden), (hidden, inner)]
        if inner % block_size[0]:  # gate and up are written apart
            return False
    return all(
        (size <= side or size % side == 0) and (own is None or size <= own or own % side == 0)
        for shape in shapes
        for size, side, own in zip(shape, block_size, module.block_size or (None, None))
    )


def _size(module: QuantizedModule) -> int:
    return sum(getattr(module, name).numel() for name in module.MATRICES)


def _best_block(modules: list[Any]) -> BlockSize:
    def plain_size(block_size: BlockSize) -> int:
        return sum(_size(module) for module in modules if not _fits(module, block_size))

    own = max(modules, key=_size).block_size
    if own is None:
        return None
    # Kernels tile by the block, and few take one that is only a row high.
    smaller = [b for b in BLOCK_SIZES if min(b) > 1 and b[0] <= own[0] and b[1] <= own[1]]
    thin = [b for b in BLOCK_SIZES if b[0] == own[0] == 1 and b[1] <= own[1]]
    choices: list[BlockSize] = [tuple(own), *smaller, *thin]
    enough = min(map(plain_size, choices)) + _PLAIN_SHARE * sum(map(_size, modules))
    return next(choice for choice in choices if plain_size(choice) <= enough)


def choose_layout(model: Any, modules: dict[str, Any]) -> Layout:
    """For these modules of the model. Its other FP8 modules are written as they are."""
    steps = rearranging_steps(model)
    is_misread = any(map(_splits_weights, steps)) or _renames_a_scale(model)
    loadable = {} if is_misread else _loadable(model, modules, steps)
    named = model.named_modules(remove_duplicate=False)
    others = {name for name, m in named if name not in modules and pretrained.holds_fp8(m)}
    if others or not loadable:
        block_size = pretrained.current_settings(model).get("weight_block_size", (128, 128))
    else:
        block_size = _best_block(list(loadable.values()))
    fitting = {name for name, module in loadable.items() if _fits(module, block_size)}
    return Layout(block_size, fitting | others, list(filter(is_stacking, steps)))
