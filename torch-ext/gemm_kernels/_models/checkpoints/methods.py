"""The families of checkpoints, but for compressed-tensors, and the table of them all."""

from __future__ import annotations

import copy
import re
from collections.abc import Collection, Sequence
from typing import Any

from .compressed import CompressedTensors
from .elements import Bytes, Mxfp4Blocks, Nvfp4
from .imported import Awq, BitsAndBytes, Gptq
from .method import Method, block_from, refuse, side_from
from .scheme import Scheme


class _OneScheme(Method):
    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        self.only = self.only_scheme()

    def only_scheme(self) -> Scheme:
        raise NotImplementedError

    def scheme(self, names: Sequence[str]) -> Scheme:
        return self.only


class _Fp8(_OneScheme):
    def only_scheme(self) -> Scheme:
        self.choice("fmt", "e4m3", ["e4m3"])
        inputs = self.choice("activation_scheme", "dynamic", ["dynamic", "static"])
        block = self.settings.get("weight_block_size")
        sides = (None, None) if block is None else block_from("weight_block_size", block)
        return Bytes("e4m3", sides, inputs, "weight_scale_inv", "activation_scale")


class _FbgemmFp8(_OneScheme):
    def only_scheme(self) -> Scheme:
        return Bytes("e4m3", (1, None), "dynamic")


class _Mxfp4(_OneScheme):
    def only_scheme(self) -> Scheme:
        return Mxfp4Blocks()


class _Awq(_OneScheme):
    def only_scheme(self) -> Scheme:
        self.choice("bits", 4, [4])
        self.choice("version", self.settings.get("format") or "gemm", ["gemm"])
        self.choice("zero_point", True, [True])
        return Awq(side_from("group_size", self.settings.get("group_size", 128)))


class _BitsAndBytes(_OneScheme):
    EXCEPTIONS = "llm_int8_skip_modules"

    def only_scheme(self) -> Scheme:
        self.choice("load_in_8bit", False, [False])
        format = self.choice("bnb_4bit_quant_type", "fp4", ["nf4", "fp4"])
        return BitsAndBytes(format, bool(self.settings.get("bnb_4bit_use_double_quant")))


class _Gptq(Method):
    SIDECAR = "quantize_config.json"

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        self.choice("pack_dtype", "int32", ["int32"])
        for key in ("adapter", "rotation", "is_marlin_format"):
            if settings.get(key):
                refuse(f"gptq with {key} {settings[key]!r}")
        self.usual = self._scheme(settings)
        self.overrides = {
            pattern: None if pattern.startswith("-:") else self._scheme(settings | changes)
            for pattern, changes in (settings.get("dynamic") or {}).items()
        }

    def _scheme(self, fields: dict[str, Any]) -> Scheme:
        default = fields.get("format") or "gptq"
        quantizer = (fields.get("meta") or {}).get("quantizer")
        quantizer = [quantizer] if isinstance(quantizer, str) else quantizer
        return Gptq(
            self.choice("bits", None, [4, 8], fields),
            side_from("group_size", fields.get("group_size", 128)),
            bool(fields.get("desc_act") and not fields.get("static_groups")),
            self.choice("checkpoint_format", default, ["gptq", "gptq_v2"], fields),
            tuple(quantizer or ["auto_gptq"]),  # GPTQModel always names itself
        )

    def scheme(self, names: Sequence[str]) -> Scheme:
        for pattern, scheme in self.overrides.items():
            if any(re.match(re.sub(r"^[+-]:", "", pattern), name) for name in names):
                if scheme is None:
                    raise ValueError(f"is quantised, but the config leaves {pattern!r} plain")
                return scheme
        return self.usual

    def excepting(self, names: Collection[str]) -> dict[str, Any]:
        plain: dict[str, Any] = {f"-:{re.escape(name)}$": {} for name in names}
        return {**self.settings, "dynamic": plain | (self.settings.get("dynamic") or {})}


_MODELOPT: dict[str, Scheme] = {
    "FP8": Bytes("e4m3", (None, None), "static"),
    "FP8_PER_CHANNEL_PER_TOKEN": Bytes("e4m3", (1, None), "dynamic"),
    "FP8_PB_WO": Bytes("e4m3", (128, 128), None),
    "NVFP4": Nvfp4(),
    "W4A16_NVFP4": Nvfp4(),
}


class _ModelOpt(Method):
    EXCEPTIONS = "ignore"
    SIDECAR = "hf_quant_config.json"

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        is_mixed = settings.get("quant_algo") == "MIXED_PRECISION"
        layers = (settings.get("quantized_layers") or {}) if is_mixed else {"": settings}
        self.layers = {name: self._scheme(fields) for name, fields in layers.items()}

    def _scheme(self, fields: dict[str, Any]) -> Scheme:
        scheme = _MODELOPT[self.choice("quant_algo", None, _MODELOPT, fields)]
        if isinstance(scheme, Nvfp4):
            self.choice("group_size", 16, [16], fields)
        return scheme

    def scheme(self, names: Sequence[str]) -> Scheme:
        for name in names:
            parts = name.split(".")
            for length in range(len(parts), -1, -1):
                if scheme := self.layers.get(".".join(parts[:length])):
                    return scheme
        raise ValueError("is quantised, but the config's quantized_layers lacks it")

    def excepting(self, names: Collection[str]) -> dict[str, Any]:
        settings = super().excepting(names)
        for name in names:
            (settings.get("quantized_layers") or {}).pop(name, None)
        return settings

    def as_sidecar(self, settings: dict[str, Any]) -> dict[str, Any]:
        kept = ("quant_algo", "kv_cache_quant_algo", "group_size", "quantized_layers")
        fields = {key: copy.deepcopy(settings[key]) for key in kept if key in settings}
        fields = {
            "kv_cache_quant_algo": None,
            **fields,
            "exclude_modules": settings.get("ignore", []),
        }
        return {"producer": settings.get("producer", {"name": "modelopt"}), "quantization": fields}


_METHODS: dict[str, type[Method]] = {
    "awq": _Awq,
    "bitsandbytes": _BitsAndBytes,
    "compressed-tensors": CompressedTensors,
    "fbgemm_fp8": _FbgemmFp8,
    "fp8": _Fp8,
    "gptq": _Gptq,
    "modelopt": _ModelOpt,
    "mxfp4": _Mxfp4,
}


def method_of(settings: dict[str, Any]) -> Method:
    name = settings.get("quant_method")
    if name not in _METHODS:
        refuse(f"quant_method {name!r}")
    return _METHODS[name](settings)
