"""The settings of compressed-tensors: read from a checkpoint, and written for a converted model."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from .elements import Bytes, DividedNvfp4, Mxfp4
from .imported import PackedIntegers
from .method import Method, block_from, refuse, side_from
from .scheme import Scheme

_UNPACKED = ("float-quantized", "int-quantized", "naive-quantized")
_FORMATS = (*_UNPACKED, "pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized")
_BYTE_FORMATS = {("float", 8): "e4m3", ("int", 8): "int8", ("int", 4): "int4"}


class _Entries:
    """A list of names and `re:` patterns."""

    def __init__(self, entries: Sequence[str] | None) -> None:
        self.names = set(entries or ())
        self.patterns = [re.compile(entry[3:]) for entry in self.names if entry.startswith("re:")]

    def rank(self, names: Sequence[str]) -> int:
        """How closely an entry names the layer, or 0."""
        if not self.names.isdisjoint(names):
            return 3
        if any(pattern.match(name) for pattern in self.patterns for name in names):
            return 2
        return int("Linear" in self.names)


def _block(weights: dict[str, Any]) -> tuple[int | None, int | None]:
    group = weights.get("group_size")
    strategy = weights.get("strategy") or {None: "tensor", -1: "channel"}.get(group, "group")
    if strategy == "block":
        return block_from("block_structure", weights.get("block_structure"))
    if strategy in ("group", "tensor_group"):
        return 1, side_from("group_size", group)
    if strategy not in ("tensor", "channel"):
        refuse(f"compressed-tensors with strategy {strategy!r}")
    return 1 if strategy == "channel" else None, None


def _kind(arguments: dict[str, Any]) -> tuple[str, int]:
    return arguments.get("type", "int"), arguments.get("num_bits", 8)


def _inputs(group: dict[str, Any]) -> str | None:
    """The products quantise inputs only to the type of 8-bit weights, and with no zero point."""
    weights, inputs = group["weights"], group.get("input_activations")
    if not inputs or _kind(inputs) != _kind(weights) or _kind(weights)[1] != 8:
        return None
    if not weights.get("symmetric", True):
        return None
    return "dynamic" if inputs.get("dynamic") or not inputs.get("symmetric", True) else "static"


class CompressedTensors(Method):
    EXCEPTIONS = "ignore"

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        for key in ("sparsity_config", "moe_sparsity_config"):
            if (format := (settings.get(key) or {}).get("format", "dense")) != "dense":
                refuse(f"compressed-tensors with {key} {format!r}")
        for group in ((settings.get("transform_config") or {}).get("config_groups") or {}).values():
            for use in group.get("apply", ()):
                if not str(use.get("location")).startswith("weight_"):  # those are folded in
                    refuse(f"compressed-tensors with an online {group.get('type')} transform")
        self.ignored = _Entries(settings.get("ignore"))
        self.groups = [
            (_Entries(group.get("targets")), self._scheme(group))
            for group in (settings.get("config_groups") or {}).values()
            if self._has_weights(group)
        ]

    def _has_weights(self, group: Any) -> bool:
        if not isinstance(group, dict):
            refuse(f"compressed-tensors with a preset in place of the config group {group!r}")
        return bool(group.get("weights"))

    def _scheme(self, group: dict[str, Any]) -> Scheme:
        format = self.choice("format", self.settings.get("format"), _FORMATS, group)
        weights = group["weights"]
        kind, block = _kind(weights), _block(weights)
        has_zero_points = not weights.get("symmetric", True)
        if format == "pack-quantized" and kind in (("int", 4), ("int", 8)) and block[0] == 1:
            has_order = weights.get("actorder") in ("group", "dynamic", True)
            return PackedIntegers(kind[1], block[1], has_order, has_zero_points=has_zero_points)
        if format in _UNPACKED and kind in _BYTE_FORMATS:
            has_zero_points &= kind[0] == "int"
            return Bytes(
                _BYTE_FORMATS[kind], block, _inputs(group), has_zero_points=has_zero_points
            )
        if (format, kind, block) == ("nvfp4-pack-quantized", ("float", 4), (1, 16)):
            return DividedNvfp4()
        if (format, kind, block) == ("mxfp4-pack-quantized", ("float", 4), (1, 32)):
            return Mxfp4()
        refuse(
            f"compressed-tensors' {format} with {kind[1]}-bit {kind[0]} weights, strategy "
            f"{weights.get('strategy')!r} and group_size {weights.get('group_size')}"
        )

    def _targeted(self, names: Sequence[str]) -> Scheme | None:
        ranks = [targets.rank(names) for targets, _ in self.groups]
        return self.groups[ranks.index(max(ranks))][1] if any(ranks) else None

    def scheme(self, names: Sequence[str]) -> Scheme:
        if self.ignored.rank(names[:1]):
            raise ValueError("is quantised, but the config's ignore list names it")
        scheme = self._targeted(names)
        if scheme is None and len(self.groups) != 1:  # a lone one may target another class
            raise ValueError("is quantised, but none of the config_groups targets it")
        return scheme or self.groups[0][1]

    def check_plain(self, names: Sequence[str]) -> None:
        if not self.ignored.rank(names) and self._targeted(names):
            raise ValueError("is plain, but the config targets it and its ignore list lacks it")


def _group_for(scheme: Scheme) -> dict[str, Any]:
    usual = {"symmetric": True, "dynamic": False}
    inputs = None
    if isinstance(scheme, Bytes):
        kind = "float" if scheme.format == "e4m3" else "int"
        format, weights = f"{kind}-quantized", {**usual, "type": kind, "num_bits": 8}
        inputs = {**weights, "dynamic": True, "strategy": "token"}
        if scheme.block[1] is not None:
            inputs |= {"strategy": "group", "group_size": scheme.block[1]}
            weights |= {"strategy": "block", "block_structure": list(scheme.block)}
        else:
            weights |= {"strategy": "channel" if scheme.block[0] else "tensor"}
    elif isinstance(scheme, PackedIntegers):
        format, weights = "pack-quantized", {**usual, "type": "int", "num_bits": scheme.bits}
        weights |= {"strategy": "group", "group_size": scheme.group_size}
    elif isinstance(scheme, Mxfp4):
        format, weights = "mxfp4-pack-quantized", {**usual, "type": "float", "num_bits": 4}
        weights |= {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
    else:
        format, weights = "nvfp4-pack-quantized", {**usual, "type": "float", "num_bits": 4}
        weights |= {"strategy": "tensor_group", "group_size": 16}
        weights |= {"scale_dtype": "torch.float8_e4m3fn"}
    return {"format": format, "weights": weights, "input_activations": inputs}


def settings_for(layers: Mapping[Scheme, Sequence[str]], plain: Collection[str]) -> dict[str, Any]:
    """The first scheme is that of every linear layer which no other names."""
    groups = [{"targets": list(names), **_group_for(scheme)} for scheme, names in layers.items()]
    groups[0]["targets"] = ["Linear"]
    formats = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": list(plain),
        "kv_cache_scheme": None,
    }
