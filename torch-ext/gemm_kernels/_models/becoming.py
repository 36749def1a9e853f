"""Turns one plain module into a quantised one. It keeps its identity and its hooks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from .._base import modes
from .._quantize.packed import Packed
from .._quantize.quantized import Quantized
from . import hosts, parallel, survey
from .base import frozen
from .gates import matching_gate
from .modules import FP8Experts, FP8Linear, QuantizedExperts, QuantizedLinear
from .scales import BlockSize


def obstacle(module: Any) -> str | None:
    """Why no quantised module can stand for this one."""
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
    elif not all(name in module._parameters for name in matrix_names(module)):
        return "the experts' matrices have other names"
    elif getattr(module, "has_post_expert_norm", False):
        return "a norm follows each expert"
    elif matching_gate(module) is None:
        return "the experts' activation is not one that moe offers"
    if survey.own_forward(module) is not type(module).forward:
        return survey.WRAPPED
    is_parallel = survey.is_parallel(module) and "_is_fsdp_managed_module" not in vars(module)
    for weight in weights:
        if type(weight) is not nn.Parameter and not (
            is_parallel and parallel.is_distributed(weight)
        ):
            return f"its weight is a {type(weight).__name__}"
        if weight.dtype not in modes.PLAIN_TYPES:
            return f"its weight has dtype {weight.dtype}"
        if weight.is_meta and hasattr(module, "_hf_hook"):
            return "its weight is offloaded"
    return None


def matrix_names(module: Any) -> tuple[str, ...]:
    if isinstance(module, nn.Linear):
        return ("weight",)
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def plain_matrices(module: Any) -> dict[str, Tensor]:
    """This rank's part of each, with the axis of the sum last."""
    stacks = {name: parallel.local(getattr(module, name).detach()) for name in matrix_names(module)}
    is_transposed = not isinstance(module, nn.Linear) and module.is_transposed
    return {name: stack.mT if is_transposed else stack for name, stack in stacks.items()}


def _become(module: Any, linear: type, experts: type) -> None:
    if survey.own_forward(module) is None:  # it was wrapped after `obstacle` looked
        raise ValueError(f"{type(module).__name__} cannot be quantised: {survey.WRAPPED}")
    hosts.prepare()
    weights = {name: getattr(module, name) for name in matrix_names(module)}
    module.compute_dtype, module.replaces_plain = next(iter(weights.values())).dtype, True
    if any(map(parallel.is_distributed, weights.values())):
        module.shards = {name: parallel.shard_of(weight) for name, weight in weights.items()}
    if isinstance(module, nn.Linear):
        module.__class__ = linear
        module.register_buffer("activation_scale", None)
    else:
        module.activation, module.MATRICES = matching_gate(module), tuple(weights)
        module.interleaved = module.has_gate and not module.is_concatenated
        module.plain_is_transposed, module.is_transposed = module.is_transposed, False
        module.plain_class, module.__class__ = type(module), experts
        for name in () if module.has_bias else weights:
            setattr(module, f"{name}_bias", None)
        if module.shards:
            parallel.mark_as_split(module, module.shards["down_proj"])
    survey.set_forward(module, type(module).forward)


def become_fp8(module: Any, weights: Mapping[str, Quantized], block_size: BlockSize) -> None:
    _become(module, FP8Linear, FP8Experts)
    module.block_size = block_size
    for name, (data, scale) in weights.items():
        setattr(module, name, frozen(data))
        module.set_scale(name, scale)


def become_packed(module: Any, weights: Mapping[str, Packed], quantizes_input: bool) -> None:
    _become(module, QuantizedLinear, QuantizedExperts)
    module.hold(weights, quantizes_input)
