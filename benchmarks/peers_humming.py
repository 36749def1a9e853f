"""Humming's products with 4-bit weights, which it quantises itself, and with our FP8 operands."""

from __future__ import annotations

import copy
import functools
import importlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tests.support.reference import Scaled

from .peers import PDL_SETTINGS, GroupedWork, guarded
from .timing import Contender, Run

REQUANTISED_TOLERANCE = 0.2  # its weights are not quite ours
_STREAM_K_TOLERANCE = 1e-2  # it adds up to ten parts of a split K in bf16

_FORMATS = {
    "int4": {"dtype": "int4", "group_size": 128},
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
}
_FP8_INPUTS = {"dtype": "float8e4m3", "group_size": 128}
# Its schema for FP8 checkpoints would widen these scales to one for each row, in bf16.
_FP8_WEIGHTS = {**_FP8_INPUTS, "group_size_n": 128}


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


class Setting(NamedTuple):
    m_major: bool  # the input's scales, which TMA can then load
    pdl: bool

    def configs(self, layer: Any, rows: int) -> dict[str, dict[str, Any]]:
        """With Humming's own tuning for these rows. Without it, a first call would compile the
        kernels of every number of rows."""
        compute = {"gemm_type": "grouped_contiguous", "use_m_major_input_scale": self.m_major}
        tune = importlib.import_module("humming.tune").get_heuristics_config
        tuning = tune(layer.humming_config, shape_m=rows, **compute)
        return {"compute_config": compute, "tuning_config": {**tuning, "use_pdl": self.pdl}}

    def laid_out(self, scale: Tensor) -> Tensor:
        if self.m_major:
            scale = F.pad(scale, (0, 0, 0, -len(scale) % 4)).t()
        return scale.contiguous()


FP8_SETTINGS = {
    f"{layout} scales, {launch}": Setting(layout == "column-major", pdl)
    for layout in ("row-major", "column-major")
    for launch, pdl in PDL_SETTINGS.items()
}


def fp8_layer(stack: Scaled) -> Any:
    data, scale = stack
    experts, n, k = data.shape
    make = importlib.import_module("humming.layer").HummingLayer
    with data.device:
        # It writes to the dictionaries.
        layer = make(
            n, k, {**_FP8_WEIGHTS}, {**_FP8_INPUTS}, num_experts=experts, torch_dtype=torch.bfloat16
        )
    layer.load_from_tensors({"weight": data.view(torch.int32), "weight_scale": scale})
    layer.transform()
    return layer


def humming_grouped(work: Sequence[GroupedWork], counts: Sequence[int]) -> dict[str, Contender]:
    """Contenders that run the FP8 products of `work` one after the other."""
    layers = functools.cache(lambda: [fp8_layer(each.b) for each in work])
    checks = [replace(each.check, tolerance=_STREAM_K_TOLERANCE) for each in work]
    ends = torch.tensor([0, *counts]).cumsum(0).int().to(work[0].a[0].device)

    def build(setting: Setting) -> Contender:
        steps = [
            functools.partial(
                layer,
                a[0],
                input_scale=setting.laid_out(a[1]),
                expert_layout=ends,
                **setting.configs(layer, sum(counts)),
            )
            for layer, (a, _, _) in zip(layers(), work, strict=True)
        ]
        return Contender(
            lambda call: [step() for step in steps],
            lambda results: max(check(out) for check, out in zip(checks, results, strict=True)),
        )

    return {
        f"Humming/{name}": guarded(functools.partial(build, setting))
        for name, setting in FP8_SETTINGS.items()
    }
