"""Puts the FP8 modules that transformers has loaded on these kernels."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from . import _gates, _modes, _modules, _survey, layers
from ._survey import ModelReport

_INTEGRATION = "transformers.integrations.finegrained_fp8"
_IMPLEMENTATION = __package__  # differs between two versions in one process


def patch_model(model: nn.Module, *, skip: Iterable[str] = (), verbose: bool = True) -> ModelReport:
    """Runs the model's `FP8Linear` and `FP8Experts` modules on these kernels from now on.

    No weight is changed or copied, and no other model is affected. With `verbose`, the report
    goes to stderr.
    """
    modules = _survey.modules_with_matrices(model)
    skipped = _survey.skipped_modules(model, skip)
    report = ModelReport([], {})
    for name, module in modules.items():
        reason = _survey.SKIPPED if module in skipped else _patch(module)
        if reason:
            report.left_alone[name] = reason
        else:
            report.changed.append(name)
    if verbose:
        print(report, file=sys.stderr)
    return report


def _patch(module: Any) -> str | None:
    """Returns the reason if it cannot."""
    if isinstance(module, (_modules.FP8Linear, _modules.FP8Experts)):
        return "already on these kernels"
    weights = [p for name, p in module.named_parameters(recurse=False) if "scale" not in name]
    types = {weight.dtype for weight in weights if weight.dim() > 1}
    if all(dtype.itemsize > 1 for dtype in types):
        return "not quantised"
    if not types <= set(_modes.FP8_TYPES):
        return f"its weights have dtype {' and '.join(sorted(map(str, types)))}, not FP8 alone"
    fp8: Any = sys.modules.get(_INTEGRATION)  # a Hub kernel may not import transformers
    if fp8 and type(module) in (fp8.FP8Linear, fp8.FP8GroupedLinear):
        return _patch_linear(module)
    if fp8 and type(module) is fp8.FP8Experts:
        return _patch_experts(module, fp8.ALL_FP8_EXPERTS_FUNCTIONS)
    return f"{type(module).__name__} is not transformers' FP8Linear or FP8Experts"


def _patch_linear(module: Any) -> str | None:
    forward = layers.FP8Linear.forward
    if _survey.own_forward(module) not in (type(module).forward, forward):
        return _survey.WRAPPED
    groups = [module.n_groups] if hasattr(module, "n_groups") else []
    shape = (0, *groups, module.weight.shape[1])
    refusal = _refusal(forward, module, module.weight.new_empty(shape, dtype=torch.bfloat16))
    if refusal is None:
        _survey.set_forward(module, forward)
    return refusal


def _patch_experts(module: Any, registry: Any) -> str | None:
    """Through transformers' registry, which the wrappers of expert parallelism end up in too."""
    forward = layers.FP8Experts.forward
    if _survey.own_forward(module) not in (type(module).forward, forward, None):
        return _survey.WRAPPED
    if module.config._experts_implementation == "deepgemm_megamoe":
        return "deepgemm_megamoe rearranges its weights"
    shard = _local_stand_in(module)
    x = shard.down_proj.new_empty((0, shard.down_proj.shape[1]), dtype=torch.bfloat16)
    refusal = _refusal(forward, shard, x, x.new_empty((0, 1), dtype=torch.int64), x[:, :1])
    if refusal:
        return refusal
    if not _gates.applies(module, _gates.declared_gate(module)):
        return "the experts' activation is not one that moe offers"
    registry.register(_IMPLEMENTATION, forward)
    # The model's config would also switch the experts that are left alone.
    module.config = copy.copy(module.config)
    module.config._experts_implementation_internal = _IMPLEMENTATION
    return None


def _local_stand_in(module: Any) -> Any:
    """The module as its forward sees it: with this rank's part of each distributed tensor."""
    shard = copy.copy(module)
    shard._parameters = {
        name: value.to_local() if hasattr(value, "to_local") else value
        for name, value in module._parameters.items()
    }
    return shard


def _refusal(forward: Any, module: Any, *empty_inputs: torch.Tensor) -> str | None:
    """A call without tokens meets every check of the arguments, and launches nothing."""
    try:
        with torch.no_grad():
            forward(module, *empty_inputs)
    except (TypeError, ValueError) as error:
        return str(error)
    return None
