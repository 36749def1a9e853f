"""The names that pickles hold. They stay as they are wherever the code moves; call none of them."""

from __future__ import annotations

import importlib.machinery
import re
import sys
from types import ModuleType
from typing import Any

import torch

from ._models.adapters import lend_weights, run_adapter_method, take_weights_back
from ._models.base import apply_keeping_types
from ._models.fp8 import dequantize_on_load
from ._models.fusion.fuse import Fusion
from ._models.hyper_connections import run_hyper_connected_layer, run_hyper_connection
from ._models.mixers import gated_norm_forward, mamba2_forward, mamba_forward
from ._models.modules import (
    FP8Experts,
    FP8GroupedLinear,
    FP8Linear,
    QuantizedExperts,
    QuantizedLinear,
)
from ._models.override import Override
from ._models.plain import Removed
from ._models.survey import ModelReport
from ._quantize.activations import GatedActivation
from ._quantize.packed import Packed
from ._quantize.quantized import Quantized
from ._quantize.sparse import Sparse24

__all__ = [
    "FP8GroupedLinear",
    "Fusion",
    "Override",
    "Removed",
    "apply_keeping_types",
    "dequantize_on_load",
    "gated_norm_forward",
    "lend_weights",
    "mamba2_forward",
    "mamba_forward",
    "run_adapter_method",
    "run_hyper_connected_layer",
    "run_hyper_connection",
    "take_weights_back",
]

# Where format version 1 says that each class of the package is.
_OLD_MODULES: dict[type, str] = {
    Quantized: "_quantized",
    Packed: "_packed",
    GatedActivation: "_activations",
    FP8Linear: "_modules",
    FP8Experts: "_modules",
    ModelReport: "_survey",
}
_PACKAGE = __name__.rpartition(".")[0]
# pip's name for the package, and those that `kernels` gives to each build.
_ANY_BUILD = re.compile(r"(?:gemm_kernels|_gemm_kernels_\w+)(?:\.(\w+))?")


class _StandIns:
    """The last finder of imports: it gives this build's classes to a pickle of any other."""

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        match = _ANY_BUILD.fullmatch(name)
        if not match or match[1] not in (None, "pickled", *_OLD_MODULES.values()):
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        home = sys.modules[__name__ if module.__name__.endswith(".pickled") else _PACKAGE]
        vars(module).update({name: getattr(home, name) for name in home.__all__})


for _kind in (*_OLD_MODULES, QuantizedLinear, QuantizedExperts, Sparse24):
    _kind.__module__ = _PACKAGE
for _name in __all__:
    globals()[_name].__module__ = __name__
sys.meta_path.append(_StandIns())
# These hold only tensors and numbers. torch.load's safe mode knows a class by its name alone.
torch.serialization.add_safe_globals(
    [
        (kind, f"{package}{module}.{kind.__name__}")
        for kind in (Quantized, Packed, GatedActivation)
        for package in (_PACKAGE, "gemm_kernels")
        for module in ("", f".{_OLD_MODULES[kind]}")
    ]
    + [(Sparse24, f"{package}.Sparse24") for package in (_PACKAGE, "gemm_kernels")]
)
