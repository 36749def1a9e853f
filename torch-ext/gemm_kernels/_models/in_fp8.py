"""The `compute_dtype` of `convert_model` and `from_pretrained`: 4-bit modules multiply in FP8."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import nn

from .._quantize.formats import FORMATS
from .._quantize.packed import require_compute_dtype
from . import matrices
from .packed import PackedModule

# Latent attention folds this weight into its queries, so a fused step has no input to round.
_FOLDED = "kv_b_proj"
_LEAST_GROUP = 16


def _has_four_bits(format: str) -> bool:
    return format in FORMATS and FORMATS[format].bits == 4


def require_option(dtype: object, format: str | None) -> None:
    """`format` is None if a checkpoint decides it."""
    if dtype is None:
        return
    require_compute_dtype(dtype, "the model", None)
    if format is not None and not _has_four_bits(format):
        raise ValueError(f"compute_dtype goes with 4-bit formats only, but format is {format!r}")


def require_some(dtype: torch.dtype | None, found: object, lack: str) -> None:
    if dtype is not None and not found:
        raise ValueError(f"compute_dtype is {dtype}, but {lack}; pass None")


def four_bit_modules(modules: Mapping[str, nn.Module]) -> dict[str, PackedModule]:
    return {
        name: module
        for name, module in modules.items()
        if isinstance(module, PackedModule)
        and any(_has_four_bits(format) for format, _ in module.forms.values())
        and _FOLDED not in name.split(".")
    }


def multiply_in(dtype: torch.dtype | None, modules: Mapping[str, PackedModule]) -> None:
    if dtype is None:
        return
    for name, module in modules.items():
        for matrix, (format, _) in module.forms.items():
            require_compute_dtype(dtype, f"{name}.{matrix}", format)
            count = getattr(module, f"{matrix}_scale").shape[-1]
            depth = module.shape_of(matrix)[-1] + module.filler_columns
            if count > 1 and matrices.side_of(count, depth) < _LEAST_GROUP:
                raise ValueError(
                    f"compute_dtype needs groups of {_LEAST_GROUP} columns or a multiple, but "
                    f"those of {name}.{matrix} are smaller or uneven; pass None"
                )
        module.product_dtype = dtype
