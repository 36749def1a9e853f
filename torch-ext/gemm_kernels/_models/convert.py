"""Turns a model's plain linear layers and experts into quantised modules, in place."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from . import adapters, becoming, in_fp8, pretrained, survey
from .base import QuantizedModule
from .checkpoints import converted
from .fp8 import dequantize_on_load
from .packed import PackedModule
from .recipes import USUAL_BLOCK, Recipe, largest_magnitudes, recipe_for
from .spared import spared_modules
from .survey import ModelReport


def convert_model(
    model: nn.Module,
    *,
    format: str = "fp8",
    block_size: Any = USUAL_BLOCK,
    group_size: int | None = None,
    compute_dtype: torch.dtype | None = None,
    skip: Iterable[str] = (),
    verbose: bool = True,
) -> ModelReport:
    """Quantises `nn.Linear` layers and transformers' experts, and frees each plain weight in turn.

    `format` is `"fp8"`, `"int8"`, `"int4"`, `"nf4"`, `"mxfp4"` or `"nvfp4"`. `block_size` is FP8's,
    with `(1, None)` for a scale for each channel, and `group_size` is int4's. The modules keep
    their identity and hooks. Heads, routers, weights that are tied or that other modules read, and
    what `skip` names stay as they are. With `verbose`, progress and the report go to stderr.

    With `compute_dtype=torch.float8_e4m3fn`, the 4-bit modules that it makes multiply in FP8.
    """
    recipe = recipe_for(format, block_size, group_size)
    in_fp8.require_option(compute_dtype, format)
    report = select(model, recipe, skip)
    in_fp8.require_some(compute_dtype, report.changed, "model has no module left to convert")
    chosen = {name: model.get_submodule(name) for name in report.changed}
    try:
        convert(model, chosen, recipe.fitted_to(chosen.values()), verbose)
    finally:  # a second call would not reach what an interrupted one has converted
        in_fp8.multiply_in(compute_dtype, in_fp8.four_bit_modules(chosen))
    if verbose:
        print(report, file=sys.stderr)
    return report


def _holds(model: nn.Module, kind: type) -> bool:
    return any(isinstance(module, kind) for module in model.modules())


def _method_in_the_way(model: Any) -> str | None:
    if pretrained.ORIGIN not in vars(model):
        return pretrained.other_method(model)
    origin = vars(model)[pretrained.ORIGIN]
    return origin["settings"]["quant_method"] if origin and _holds(model, PackedModule) else None


def select(model: nn.Module, recipe: Recipe, skip: Iterable[str]) -> ModelReport:
    modules = survey.modules_with_matrices(model)
    spared = spared_modules(model)
    for whole in pretrained.outermost_pretrained(model):
        if method := _method_in_the_way(whole):
            spared |= dict.fromkeys(whole.modules(), f"already quantised, with {method}")
    spared |= dict.fromkeys(survey.skipped_modules(model, skip), survey.SKIPPED)
    report = ModelReport([], {})
    for name, module in modules.items():
        reason = spared.get(module) or becoming.obstacle(module) or recipe.obstacle(module)
        if reason:
            report.left_alone[name] = reason
        else:
            report.changed.append(name)
    return report


def _require_compatible(model: Any, recipe: Recipe) -> None:
    """One config describes the whole checkpoint."""
    if pretrained.ORIGIN in vars(model) and not _holds(model, QuantizedModule):
        pretrained.forget_settings(model)  # merged adapters have made every module plain
    is_nf4 = {converted.is_nf4(m) for m in model.modules() if isinstance(m, QuantizedModule)}
    if is_nf4 - {recipe.format == "nf4"}:
        raise ValueError("no checkpoint can hold NF4 beside another format, and model has one")
    if recipe.is_block_fp8 and not _holds(model, PackedModule):
        pretrained.require_compatible(model, recipe.block_size)


def convert(model: nn.Module, chosen: dict[str, Any], recipe: Recipe, verbose: bool) -> None:
    """Those of the `chosen` modules that are still plain."""
    changed = set(chosen.values())
    wholes = pretrained.outermost_pretrained(model)
    wholes_changed = [whole for whole in wholes if not changed.isdisjoint(whole.modules())]
    for whole in wholes_changed:
        _require_compatible(whole, recipe)
    plain = {name: m for name, m in chosen.items() if not isinstance(m, QuantizedModule)}
    fellows = {name: recipe.sharing_a_scale(name, plain) for name in plain}
    largest = {
        name: largest_magnitudes(becoming.plain_matrices(module)["weight"])
        for name, module in plain.items()
        if fellows[name]
    }
    try:
        label = f"Converting to {recipe.format.upper()}"
        for name in survey.with_progress(list(plain), label, verbose):
            shared = [largest[each].to(largest[name].device) for each in fellows[name]]
            _convert_module(plain[name], recipe, torch.stack(shared).amax(0) if shared else None)
        for module in model.modules() if chosen and recipe.is_block_fp8 else ():
            if type(module) is nn.Linear and not module._load_state_dict_pre_hooks:
                module.register_load_state_dict_pre_hook(dequantize_on_load)  # type: ignore[no-untyped-call]
    finally:  # a model that is converted in part works, and must say what it is
        adapters.serve_existing(model)
        for whole in wholes_changed:
            if _holds(whole, PackedModule):
                converted.describe(whole)
            elif recipe.is_block_fp8:
                pretrained.describe_as_fp8(whole, recipe.block_size)


def _convert_module(module: Any, recipe: Recipe, largest: torch.Tensor | None) -> None:
    matrices = becoming.plain_matrices(module).items()
    recipe.install(module, {name: recipe.rounded(w, w.device, largest) for name, w in matrices})
