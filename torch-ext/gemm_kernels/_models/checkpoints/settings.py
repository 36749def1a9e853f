"""Finds a checkpoint's quantisation settings, and evens out how they are spelt."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

# Where libraries keep them beside the config, and the method that each file implies.
_SIDECARS = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
_OLD_KEYS = {"w_bit": "bits", "q_group_size": "group_size", "exclude_modules": "ignore"}
_WORDS = {
    *("quant_method", "format", "checkpoint_format", "version", "pack_dtype", "fmt"),
    *("activation_scheme", "bnb_4bit_quant_type", "type", "strategy", "actorder"),
}
_BY_NAME = ("dynamic", "quantized_layers", "config_groups")  # their keys are the user's


def _respelt(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        if key in _BY_NAME:
            return {name: _respelt(item) for name, item in value.items()}
        return {str(k).lower(): _respelt(item, str(k).lower()) for k, item in value.items()}
    value = getattr(value, "value", value)  # of an enum
    if isinstance(value, str) and key.endswith("quant_algo"):
        return value.upper()
    return value.lower() if isinstance(value, str) and key in _WORDS else value


def _flattened(fields: Any, source: str) -> dict[str, Any]:
    fields = fields.to_dict() if hasattr(fields, "to_dict") else fields
    if not isinstance(fields, dict):
        raise ValueError(f"{source} holds a {type(fields).__name__}, but must hold a JSON object")
    fields = _respelt(fields)
    fields |= fields.pop("quantization", None) or {}  # as ModelOpt nests them
    return {_OLD_KEYS.get(key, key): value for key, value in fields.items()}


def _read(path: str) -> dict[str, Any]:
    try:
        return _flattened(json.loads(Path(path).read_bytes()), path)
    except (json.JSONDecodeError, UnicodeError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None


def _method_name(fields: dict[str, Any]) -> Any:
    if "quant_algo" in fields:
        return "modelopt"
    if fields.get("load_in_4bit") or fields.get("load_in_8bit"):
        return "bitsandbytes"
    name = fields.get("quant_method") or fields.get("method")
    return re.sub("^compressed.tensors$", "compressed-tensors", name) if name else None


def settings_of(in_config: Any, find_file: Callable[[str], str | None]) -> dict[str, Any] | None:
    """A file beside the config gives what the config's `quantization_config` lacks."""
    fields = _flattened(in_config or {}, "quantization_config")
    for name, implied in _SIDECARS.items():
        method = _method_name(fields)
        if method in (None, "gptq", "awq", "modelopt") and (path := find_file(name)):
            beside = _read(path)
            beside["quant_method"] = _method_name(beside) or implied
            if method in (None, beside["quant_method"]):
                fields = beside | {key: value for key, value in fields.items() if value is not None}
    return fields | {"quant_method": _method_name(fields)} if fields else None
