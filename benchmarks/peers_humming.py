"""Humming's products with 4-bit weights. It quantises plain weights itself."""

from __future__ import annotations

import copy
import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .timing import Run

REQUANTISED_TOLERANCE = 0.2  # its weights are not quite ours

_FORMATS = {
    "int4": {"dtype": "int4", "group_size": 128},
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
}


def _layer(weight: Tensor, format: str, **options: Any) -> Any:
    make = importlib.import_module("humming.layer").HummingLayer
    layer = make(*weight.shape[-2:], _FORMATS[format], torch_dtype=weight.dtype, **options)
    layer.to(weight.device).load_from_unquantized(weight)
    layer.transform()
    return layer


def humming_layers(weight: Tensor, format: str) -> Callable[[Tensor, int], Run]:
    """For an input, its products with that many copies, which the untimed first call makes."""
    first = functools.cache(lambda: _layer(weight, format))
    copies = functools.lru_cache(1)(lambda count: [copy.deepcopy(first()) for _ in range(count)])
    return lambda x, count: lambda call: copies(count)[call % count](x)


def humming_experts(stacks: Sequence[Tensor], format: str) -> Callable[[Sequence[int]], Run]:
    """For these counts of rows, a product with each stack, of rows that are already sorted."""
    padding = {"pad_n_to_multiple": 256, "pad_k_to_multiple": 128}
    layers = functools.cache(
        lambda: [_layer(each, format, num_experts=len(each), **padding) for each in stacks]
    )
    grouped = {"gemm_type": "grouped_contiguous"}

    def products(counts: Sequence[int]) -> Run:
        ends = torch.tensor([0, *counts], device=stacks[0].device).cumsum(0)
        inputs = [each.new_empty(sum(counts), each.shape[-1]).normal_() for each in stacks]
        return lambda call: [
            (x, layer(x, expert_layout=ends, compute_config=grouped))
            for x, layer in zip(inputs, layers(), strict=True)
        ]

    return products
