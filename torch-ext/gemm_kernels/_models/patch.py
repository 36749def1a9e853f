"""Puts the FP8 modules that transformers has loaded on these kernels."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from .. import layers
from .._base import modes
from . import adapters, becoming, gates, hosts, pretrained, survey
from .base import QuantizedModule, apply_keeping_types
from .fp8 import FP8Module, scale_name
from .modules import FP8Experts, FP8GroupedLinear, FP8Linear
from .override import Override
from .parallel import local
from .rounding import looks_dequantised, recovered
from .scales import BLOCK_SIZES, coarsened
from .spared import spared_modules
from .survey import ModelReport

_INTEGRATION = "transformers.integrations.finegrained_fp8"
_IMPLEMENTATION = __package__  # differs between two versions in one process
_NOT_QUANTISED = "not quantised"


def patch_model(model: nn.Module, *, skip: Iterable[str] = (), verbose: bool = True) -> ModelReport:
    """Runs the FP8 checkpoint that transformers has loaded on these kernels from now on.

    Its `FP8Linear` and `FP8Experts` modules become ours, around the same codes. Weights that were
    dequantised on the way get their codes back. With `verbose`, the report goes to stderr.
    """
    modules = survey.modules_with_matrices(model)
    skipped = survey.skipped_modules(model, skip)
    wholes = list(filter(_came_from_fp8, pretrained.outermost_pretrained(model)))
    spared = spared_modules(model) if wholes else {}
    restorable = {module for whole in wholes for module in whole.modules()} - set(spared)
    dtype = _model_dtype(model)
    report = ModelReport([], {})
    try:
        for name, module in survey.with_progress(list(modules.items()), "Patching", verbose):
            reason = survey.SKIPPED if module in skipped else _patch(module, dtype)
            if reason == _NOT_QUANTISED and module in restorable:
                reason = _restore(module)
            if reason:
                report.left_alone[name] = reason
            else:
                report.changed.append(name)
    finally:
        _settle(model, wholes)
    if verbose:
        print(report, file=sys.stderr)
    return report


def _came_from_fp8(model: Any) -> bool:
    if settings := pretrained.current_settings(model):
        return bool(settings.get("quant_method") == "fp8")
    # The first is the only mark that transformers leaves on a model that it has dequantised.
    return vars(model).get("is_quantized") is False or hasattr(model.config, pretrained.DEQUANTISED)


def _model_dtype(model: nn.Module) -> torch.dtype:
    plain = (p for name, p in model.named_parameters() if "scale" not in name)
    return next((p.dtype for p in plain if p.dtype in modes.PLAIN_TYPES), torch.bfloat16)


def _settle(model: nn.Module, wholes: list[Any]) -> None:
    adapters.serve_existing(model)
    for module in model.modules():
        if type(module).__module__ == _INTEGRATION:
            vars(module)["_apply"] = Override(module, apply_keeping_types)
    for whole in wholes:
        ours = [module for module in whole.modules() if isinstance(module, FP8Module)]
        if ours:
            whole.is_quantized = False  # for which transformers refuses casts and training
            if not pretrained.current_settings(whole):
                pretrained.describe_as_fp8(whole, ours[0].block_size)


def _restore(module: Any) -> str | None:
    if becoming.obstacle(module):
        return _NOT_QUANTISED
    matrices = becoming.plain_matrices(module)
    for block_size in BLOCK_SIZES if all(map(looks_dequantised, matrices.values())) else ():
        weights = {}
        for name, matrix in matrices.items():
            if (weight := recovered(matrix, block_size)) is None:
                break
            weights[name] = weight
        else:
            becoming.become_fp8(module, weights, block_size)
            return None
    return _NOT_QUANTISED


def _patch(module: Any, dtype: torch.dtype) -> str | None:
    """Returns the reason if it cannot."""
    if isinstance(module, QuantizedModule):
        return "already on these kernels"
    weights = [p for name, p in module.named_parameters(recurse=False) if "scale" not in name]
    types = {weight.dtype for weight in weights if weight.dim() > 1}
    if all(kind.itemsize > 1 for kind in types):
        return _NOT_QUANTISED
    if not types <= set(modes.FP8_TYPES):
        return f"its weights have dtype {' and '.join(sorted(map(str, types)))}, not FP8 alone"
    fp8: Any = sys.modules.get(_INTEGRATION)  # a Hub kernel may not import transformers
    if fp8 and type(module) in (fp8.FP8Linear, fp8.FP8GroupedLinear):
        refusal = _patch_linear(module)
    elif fp8 and type(module) is fp8.FP8Experts:
        refusal = _patch_experts(module, fp8.ALL_FP8_EXPERTS_FUNCTIONS)
    else:
        return f"{type(module).__name__} is not transformers' FP8Linear or FP8Experts"
    if refusal is None:
        hosts.prepare()
        module.compute_dtype, module.code_dtype, module.replaces_plain = dtype, types.pop(), True
        module.keep_scales_as_buffers()
        _use_largest_blocks(module)
    return refusal


def _patch_linear(module: Any) -> str | None:
    forward = layers.FP8Linear.forward
    if survey.own_forward(module) not in (type(module).forward, forward):
        return survey.WRAPPED
    groups = [module.n_groups] if hasattr(module, "n_groups") else []
    shard = _local_stand_in(module)
    shape = (0, *groups, shard.weight.shape[1])
    refusal = _refusal(forward, shard, shard.weight.new_empty(shape, dtype=torch.bfloat16))
    if refusal is None:
        module.__class__ = FP8GroupedLinear if groups else FP8Linear
        survey.set_forward(module, FP8Linear.forward)
    return refusal


def _patch_experts(module: Any, registry: Any) -> str | None:
    forward, own_forward = layers.FP8Experts.forward, survey.own_forward(module)
    if own_forward not in (type(module).forward, forward, None):
        return survey.WRAPPED
    if module.config._experts_implementation == "deepgemm_megamoe":
        return "deepgemm_megamoe rearranges its weights"
    shard = _local_stand_in(module)
    x = shard.down_proj.new_empty((0, shard.down_proj.shape[1]), dtype=torch.bfloat16)
    refusal = _refusal(forward, shard, x, x.new_empty((0, 1), dtype=torch.int64), x[:, :1])
    if refusal:
        return refusal
    gate = gates.declared_gate(module)
    if not gates.applies(module, gate):
        return "the experts' activation is not one that moe offers"
    module.activation, module.interleaved = gate, False
    module.__class__ = FP8Experts
    if own_forward is not None:
        survey.set_forward(module, FP8Experts.forward)
        return None
    # An unknown wrapper holds transformers' forward, which looks in its registry.
    registry.register(_IMPLEMENTATION, FP8Experts.forward)
    module.config = copy.copy(module.config)  # the model's would also switch experts left alone
    module.config._experts_implementation_internal = _IMPLEMENTATION
    return None


def _use_largest_blocks(module: Any) -> None:
    """`save_pretrained` repeats scales for smaller blocks, and those are slower."""
    own = module.block_size and tuple(module.block_size)
    if own not in BLOCK_SIZES or any(scale_name(n) not in module._buffers for n in module.MATRICES):
        return
    for block_size in BLOCK_SIZES[: BLOCK_SIZES.index(own)]:
        scales: dict[str, Any] = {
            name: coarsened(
                getattr(module, scale_name(name)), getattr(module, name).shape, own, block_size
            )
            for name in module.MATRICES
        }
        if all(scale is not None for scale in scales.values()):
            module.block_size = block_size
            for name, scale in scales.items():
                module.set_scale(name, scale)
            return


def _local_stand_in(module: Any) -> Any:
    """The module as its forward sees it: with this rank's part of each distributed tensor."""
    shard = copy.copy(module)
    shard._parameters = {name: local(value) for name, value in module._parameters.items()}
    return shard


def _refusal(forward: Any, module: Any, *empty_inputs: torch.Tensor) -> str | None:
    """A call without tokens meets every check of the arguments, and launches nothing."""
    try:
        with torch.no_grad():
            forward(module, *empty_inputs)
    except (TypeError, ValueError) as error:
        return str(error)
    return None
