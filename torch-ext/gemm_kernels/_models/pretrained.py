"""The `quantization_config` of a transformers model."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from .scales import BlockSize

# A checkpoint is often loaded under another head, which transformers must not take for FP8.
OTHER_HEADS = ("lm_head", "score", "classifier", "qa_outputs")
# A field of the config of a checkpoint in which every FP8 module is dequantised.
DEQUANTISED = "dequantized_from_fp8"
# An attribute of a model that has had `PackedModule`s: what `from_pretrained` kept of their
# checkpoint, or None if they were converted.
ORIGIN = "_quantized_origin"


def is_pretrained(model: object) -> bool:
    modeling: Any = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)


def outermost_pretrained(model: nn.Module) -> Iterator[Any]:
    """The model itself, or those that wrappers such as peft's and DDP hold."""
    if is_pretrained(model):
        yield model
    else:
        for child in model.children():
            yield from outermost_pretrained(child)


def current_settings(model: Any) -> dict[str, Any]:
    settings = getattr(model.config, "quantization_config", None) or {}
    return settings if isinstance(settings, dict) else settings.to_dict()


def forget_settings(model: Any) -> None:
    """Of a model that is plain again."""
    for name in (ORIGIN, "hf_quantizer", "quantization_method", "is_quantized"):
        vars(model).pop(name, None)
    for part in filter(is_pretrained, model.modules()):
        for name in ("quantization_config", "_is_quantized", DEQUANTISED):
            vars(part.config).pop(name, None)


def other_method(model: Any) -> str | None:
    """The method that the model is quantised with, unless that is FP8."""
    method = current_settings(model).get("quant_method", "fp8")
    return None if method == "fp8" else str(getattr(method, "value", method))


def _fp8_settings(block_size: BlockSize) -> dict[str, Any]:
    return {"activation_scheme": "dynamic", "weight_block_size": block_size and list(block_size)}


def require_compatible(model: Any, block_size: BlockSize) -> None:
    """One config describes the whole checkpoint."""
    fields = current_settings(model)
    for key, wanted in _fp8_settings(block_size).items() if fields else ():
        given = fields.get(key)
        if (list(given) if isinstance(given, tuple) else given) != wanted:
            raise ValueError(
                f"model is already quantised with {key} {given!r}, and this call needs {wanted!r}"
            )


def loading_steps(model: Any) -> list[Any]:
    """How transformers renames and rearranges the tensors of this architecture's checkpoints."""
    mapping: Any = sys.modules["transformers.conversion_mapping"]
    return list(mapping.get_model_conversion_mapping(model, add_legacy=False))


def renamed(key: str, steps: Iterable[Any]) -> str:
    for step in steps:
        key, _ = step.rename_source_key(key)
    return key


def may_match(pattern: str, name: str) -> bool:
    """Whether some release of transformers matches the name with this entry of a list."""
    return name.endswith(pattern) or re.match(pattern, name) is not None


def _spelt_out(name: str) -> str:
    """A pattern for the name that holds none of its words."""
    return "".join(f"[{re.escape(letter)}]" for letter in name)


def exceptions(model: Any, quantised: Iterable[str]) -> list[str]:
    """Entries that name every module which transformers would load in FP8, but for `quantised`."""
    prefix = f"{model.base_model_prefix}."
    taken = set(quantised)
    # With and without the prefix, since the backbone and the whole model load each other's files.
    spellings = {form for name in taken for form in (name, name.removeprefix(prefix))}
    spellings |= {prefix + name for name in spellings}

    def is_safe(entry: str) -> bool:
        return not any(may_match(entry, name) for name in spellings)

    steps, entries = loading_steps(model), []
    for name, module in model.named_modules(remove_duplicate=False):
        if name not in taken and (isinstance(module, nn.Linear) or name.endswith(".experts")):
            short = name.removeprefix(prefix)
            # transformers renames the entries as it does a checkpoint's keys, even if they are new.
            if renamed(f"{name}.", steps) != f"{name}." or renamed(name, steps) != name:
                entries.append(f"({_spelt_out(prefix)})?{_spelt_out(short)}$")
            elif is_safe(name) and is_safe(short):
                entries += [name, short]
            else:
                entries.append(f"({re.escape(prefix)})?{re.escape(short)}$")
    return list(dict.fromkeys([*entries, *filter(is_safe, OTHER_HEADS)]))


def settings_for(model: Any, block_size: BlockSize, quantised: Iterable[str]) -> dict[str, Any]:
    """Of a checkpoint in which the named modules are FP8."""
    return {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        **current_settings(model),
        "weight_block_size": block_size and list(block_size),
        "modules_to_not_convert": exceptions(model, quantised),
    }


def holds_fp8(module: nn.Module) -> bool:
    return any(parameter.element_size() == 1 for parameter in module.parameters(recurse=False))


def holds_codes(module: nn.Module) -> bool:
    matrices = (parameter for parameter in module.parameters(recurse=False) if parameter.dim() > 1)
    return any(m.element_size() == 1 or m.dtype == torch.int32 for m in matrices)


def describe_as_fp8(model: Any, block_size: BlockSize) -> None:
    names = [name for name, module in model.named_modules() if holds_fp8(module)]
    if names:
        model.config.quantization_config = settings_for(model, block_size, names)
