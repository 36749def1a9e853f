"""Turns a model's plain linear layers and experts into FP8 modules, in place."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .._base import modes
from .._quantize.quantized import Quantized, quantize
from . import adapters, hosts, pretrained, survey
from .base import dequantize_on_load, frozen
from .gates import matching_gate
from .modules import FP8Experts, FP8Linear
from .scales import BlockSize, checked_block
from .spared import spared_modules
from .survey import ModelReport


def convert_model(
    model: nn.Module,
    *,
    block_size: BlockSize = (128, 128),
    skip: Iterable[str] = (),
    verbose: bool = True,
) -> ModelReport:
    """Quantises `nn.Linear` layers and transformers' experts, and frees each plain weight in turn.

    The modules become `FP8Linear` and `FP8Experts`, and keep their identity and hooks. Heads,
    routers, weights that are tied or that other modules read, and what `skip` names stay as they
    are. With `verbose`, progress and the report go to stderr.
    """
    block_size = checked_block(block_size)
    modules = survey.modules_with_matrices(model)
    wholes = list(pretrained.outermost_pretrained(model))
    spared = spared_modules(model)
    for whole in wholes:
        if method := pretrained.other_method(whole):
            spared |= dict.fromkeys(whole.modules(), f"already quantised, with {method}")
    spared |= dict.fromkeys(survey.skipped_modules(model, skip), survey.SKIPPED)
    report = ModelReport([], {})
    for name, module in modules.items():
        reason = spared.get(module) or obstacle(module)
        if reason:
            report.left_alone[name] = reason
        else:
            report.changed.append(name)
    changed = [modules[name] for name in report.changed]
    wholes = [whole for whole in wholes if not set(changed).isdisjoint(whole.modules())]
    for whole in wholes:
        pretrained.require_compatible(whole, block_size)
    try:
        for module in survey.with_progress(changed, "Converting to FP8", verbose):
            weights = {
                name: _quantized(w, block_size) for name, w in plain_matrices(module).items()
            }
            become_fp8(module, weights, block_size)
        for module in modules.values() if changed else ():
            if type(module) is nn.Linear and not module._load_state_dict_pre_hooks:
                module.register_load_state_dict_pre_hook(dequantize_on_load)  # type: ignore[no-untyped-call]
    finally:  # a model that is converted in part works, and must say what it is
        adapters.serve_existing(model)
        for whole in wholes:
            pretrained.describe_as_fp8(whole, block_size)
    if verbose:
        print(report, file=sys.stderr)
    return report


def obstacle(module: Any) -> str | None:
    """Why no FP8 module can stand for this one."""
    weights = [p for p in module.parameters(recurse=False) if p.dim() > 1]
    if any(weight.element_size() == 1 or not weight.is_floating_point() for weight in weights):
        return "already quantised"
    if isinstance(module, nn.Linear):
        if type(module) is not nn.Linear:
            return f"{type(module).__name__} is a subclass of nn.Linear, and may do more"
        if not isinstance(getattr(module, "weight", None), nn.Parameter):
            return "its weight is computed from other tensors"
    elif not hasattr(module, "is_concatenated"):
        return "neither nn.Linear nor experts of transformers' common form"
    elif not module.has_gate:
        return "the experts have no gate"
    elif getattr(module, "has_post_expert_norm", False):
        return "a norm follows each expert"
    elif matching_gate(module) is None:
        return "the experts' activation is not one that moe offers"
    if survey.own_forward(module) is not type(module).forward:
        return survey.WRAPPED
    for weight in weights:
        if type(weight) is not nn.Parameter:
            return f"its weight is a {type(weight).__name__}"
        if weight.dtype not in modes.PLAIN_TYPES:
            return f"its weight has dtype {weight.dtype}"
        if weight.is_meta and hasattr(module, "_hf_hook"):
            return "its weight is offloaded"
    return None


def plain_matrices(module: Any) -> dict[str, Tensor]:
    """Each with the axis of the sum last."""
    if isinstance(module, nn.Linear):
        return {"weight": module.weight.detach()}
    stacks = {name: getattr(module, name).detach() for name in FP8Experts.MATRICES}
    return {name: stack.mT if module.is_transposed else stack for name, stack in stacks.items()}


def _quantized(weight: Tensor, block_size: BlockSize) -> Quantized:
    block = (None, None) if block_size is None else (block_size[0], block_size[1])
    data, scale = quantize(weight, block=block)
    return Quantized(data, scale.clone(memory_format=torch.contiguous_format))


def become_fp8(module: Any, weights: dict[str, Quantized], block_size: BlockSize) -> None:
    hosts.prepare()
    module.compute_dtype = getattr(module, next(iter(weights))).dtype
    module.block_size, module.replaces_plain = block_size, True
    if isinstance(module, nn.Linear):
        module.__class__ = FP8Linear
        module.register_buffer("activation_scale", None)
    else:
        module.activation, module.interleaved = matching_gate(module), not module.is_concatenated
        module.plain_is_transposed, module.is_transposed = module.is_transposed, False
        module.__class__ = FP8Experts
        if not module.has_bias:
            module.gate_up_proj_bias = module.down_proj_bias = None
    for name, (data, scale) in weights.items():
        setattr(module, name, frozen(data))
        module.set_scale(name, scale)
    survey.set_forward(module, type(module).forward)
