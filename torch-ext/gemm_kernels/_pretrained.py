"""Makes `save_pretrained` write a converted model as an FP8 checkpoint that transformers loads."""

from __future__ import annotations

import sys
from typing import Any

from torch import nn

from ._checkpoints import BlockSize
from ._modules import FP8Experts

_STACKING = {"MergeModulelist", "Concatenate"}


def _is_pretrained(model: nn.Module) -> bool:
    modeling: Any = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)


def _settings(block_size: BlockSize) -> dict[str, Any]:
    return {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": None if block_size is None else list(block_size),
    }


def _earlier_settings(model: Any) -> dict[str, Any]:
    earlier = getattr(model.config, "quantization_config", None) or {}
    return earlier if isinstance(earlier, dict) else earlier.to_dict()


def require_compatible(model: Any, block_size: BlockSize) -> None:
    """One config describes the whole checkpoint."""
    fields = _earlier_settings(model) if _is_pretrained(model) else {}
    if not fields:
        return
    for key, wanted in _settings(block_size).items():
        given = fields.get(key)
        if (list(given) if isinstance(given, tuple) else given) != wanted:
            raise ValueError(
                f"model is already quantised with {key} {given!r}, and this call needs {wanted!r}"
            )


def describe_as_fp8(model: Any, block_size: BlockSize) -> None:
    if not _is_pretrained(model):
        return
    plain = [
        name
        for name, module in model.named_modules()
        if (isinstance(module, nn.Linear) or name.endswith(".experts"))
        and not any(parameter.element_size() == 1 for parameter in module.parameters())
    ]
    model.config.quantization_config = {
        **_earlier_settings(model),
        **_settings(block_size),
        "modules_to_not_convert": plain,
    }
    model._weight_conversions = _conversions(model, _experts_split(model, block_size))


def _experts_split(model: nn.Module, block_size: BlockSize) -> bool:
    """Whether the stacks can be stored as a gate, an up and a down matrix for each expert."""
    for module in model.modules():
        if isinstance(module, FP8Experts):
            _, hidden, inner = module.down_proj.shape
            # Some releases of transformers squeeze a scale's axis of size 1 away as they split.
            if block_size is None or inner % block_size[0] or min(hidden, inner) <= max(block_size):
                return False
    return True


def _conversions(model: Any, split_experts: bool) -> list[Any]:
    """What transformers undoes while saving. It would rearrange weights without their scales."""
    conversions = getattr(model, "_weight_conversions", None)
    if conversions is None:  # the model was not loaded from a checkpoint
        mapping: Any = sys.modules["transformers.conversion_mapping"]
        defaults = mapping.get_model_conversion_mapping(model, add_legacy=False)
        conversions = [step for step in defaults if type(step).__name__ != "PrefixChange"]
    kept = []
    for step in conversions:
        operations = {type(operation).__name__ for operation in getattr(step, "operations", ())}
        if not operations:
            kept.append(step)
        elif split_experts and "MergeModulelist" in operations and operations <= _STACKING:
            sources, targets = step.source_patterns, step.target_patterns
            if all(source.endswith(".weight") for source in sources):
                scales = [[f"{name}_scale_inv" for name in names] for names in (sources, targets)]
                kept += [step, type(step)(*scales, operations=step.operations)]
    return kept
