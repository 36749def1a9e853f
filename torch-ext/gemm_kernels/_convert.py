"""Turns a model's plain linear layers and experts into FP8 modules, in place."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from . import _modes, _survey
from ._checkpoints import BlockSize
from ._gates import matching_gate
from ._modules import FP8Experts, FP8Linear, checked_block, frozen
from ._pretrained import describe_as_fp8, require_compatible
from ._quantized import Quantized, quantize
from ._survey import ModelReport

_ROUTER_NAMES = ("gate", "router", "shared_expert_gate")


def convert_model(
    model: nn.Module,
    *,
    block_size: BlockSize = (128, 128),
    skip: Iterable[str] = (),
    verbose: bool = True,
) -> ModelReport:
    """Quantises `nn.Linear` layers and transformers' experts, and frees each plain weight in turn.

    The modules become `FP8Linear` and `FP8Experts`, and keep their identity and hooks. The output
    head, routers, tied weights and what `skip` names stay as they are. With `verbose`, progress and
    the report go to stderr.
    """
    block_size = checked_block(block_size)
    modules = _survey.modules_with_matrices(model)
    spared = _spared(model) | dict.fromkeys(_survey.skipped_modules(model, skip), _survey.SKIPPED)
    report = ModelReport([], {})
    for name, module in modules.items():
        reason = spared.get(module) or _obstacle(module)
        if reason:
            report.left_alone[name] = reason
        else:
            report.changed.append(name)
    if report.changed:
        require_compatible(model, block_size)
        try:
            _convert_each([modules[name] for name in report.changed], block_size, verbose)
        finally:  # a model that is converted in part works, and must save as what it is
            describe_as_fp8(model, block_size)
    if verbose:
        print(report, file=sys.stderr)
    return report


def _convert_each(modules: list[nn.Module], block_size: BlockSize, verbose: bool) -> None:
    for done, module in enumerate(modules, 1):
        (_convert_linear if isinstance(module, nn.Linear) else _convert_experts)(module, block_size)
        _survey.set_forward(module, type(module).forward)
        if verbose:
            _show_progress(done, len(modules))


def _show_progress(done: int, total: int) -> None:
    on_terminal = sys.stderr.isatty()
    if on_terminal or 10 * done // total > 10 * (done - 1) // total:
        end = "\r" if on_terminal and done < total else "\n"
        print(f"Converting to FP8: {done} of {total} modules", end=end, file=sys.stderr, flush=True)


def _spared(model: nn.Module) -> dict[nn.Module, str]:
    """Modules that their place in the model rules out."""
    reasons = dict.fromkeys(_survey.tied_modules(model), "its weight is tied to another module's")
    for parent in model.modules():
        children = dict(parent.named_children())
        if "experts" in children:
            for router in filter(None, map(children.get, _ROUTER_NAMES)):
                reasons |= dict.fromkeys(router.modules(), "a router")
        if isinstance(parent, nn.TransformerEncoderLayer) or "dt_proj" in children:  # as Mamba's
            reasons |= dict.fromkeys(children.values(), "its parent reads the weight directly")
        for attribute in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"):
            for pattern in getattr(parent, attribute, None) or ():
                kept = (m for name, m in parent.named_modules() if _survey.is_within(name, pattern))
                reasons |= dict.fromkeys(kept, "the model keeps it in high precision")
        head = getattr(parent, "get_output_embeddings", lambda: None)()
        if isinstance(head, nn.Module):
            reasons[head] = "the output head"
    return reasons


def _obstacle(module: Any) -> str | None:
    weights = [p for name, p in module.named_parameters(recurse=False) if p.dim() > 1]
    if any(weight.element_size() == 1 for weight in weights):
        return "already quantised"
    if isinstance(module, nn.Linear):
        if type(module) is not nn.Linear:
            return f"{type(module).__name__} is a subclass of nn.Linear, and may do more"
        if not isinstance(module.weight, nn.Parameter):
            return "its weight is computed from other tensors"
    elif not hasattr(module, "is_concatenated"):
        return "neither nn.Linear nor experts of transformers' common form"
    elif not module.has_gate:
        return "the experts have no gate"
    elif getattr(module, "has_post_expert_norm", False):
        return "a norm follows each expert"
    elif matching_gate(module) is None:
        return "the experts' activation is not one that moe offers"
    if _survey.own_forward(module) is not type(module).forward:
        return _survey.WRAPPED
    for weight in weights:
        if type(weight) is not nn.Parameter:
            return f"its weight is a {type(weight).__name__}"
        if weight.dtype not in _modes.PLAIN_TYPES:
            return f"its weight has dtype {weight.dtype}"
        if weight.is_meta and hasattr(module, "_hf_hook"):
            return "its weight is offloaded"
    return None


def _quantized(weight: Tensor, block_size: BlockSize) -> Quantized:
    block = (None, None) if block_size is None else (block_size[0], block_size[1])
    data, scale = quantize(weight.detach(), block=block)
    return Quantized(data, scale.clone(memory_format=torch.contiguous_format))


def _convert_linear(module: Any, block_size: BlockSize) -> None:
    data, scale = _quantized(module.weight, block_size)
    module.__class__ = FP8Linear
    module.weight = frozen(data)
    module.weight_scale_inv = frozen(scale.reshape(()) if block_size is None else scale)
    module.activation_scale = None
    module.block_size = block_size


def _convert_experts(module: Any, block_size: BlockSize) -> None:
    stacks = {}
    for name in ("gate_up_proj", "down_proj"):
        weight = getattr(module, name)
        stacks[name] = _quantized(weight.mT if module.is_transposed else weight, block_size)
    module.activation = matching_gate(module)
    module.interleaved = not module.is_concatenated
    module.block_size, module.is_transposed = block_size, False
    module.__class__ = FP8Experts
    for name, (data, scale) in stacks.items():
        if name == "gate_up_proj" and scale.shape[1] == 1:
            scale = scale.repeat(1, 2, 1)  # checkpoints have at least one for each half
        setattr(module, name, frozen(data))
        setattr(module, f"{name}_scale_inv", frozen(scale))
        if not module.has_bias:
            setattr(module, f"{name}_bias", None)
