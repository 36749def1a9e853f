"""Gives a plain model back."""

from __future__ import annotations

import copy
from typing import Any, TypeVar

import torch
from torch import nn

from . import adapters, pretrained, saving, survey
from .base import QuantizedModule
from .modules import FP8GroupedLinear
from .plain import make_plain

Model = TypeVar("Model", bound=nn.Module)


def _lacks_plain_class(module: Any) -> bool:
    is_linear = isinstance(module, nn.Linear) and not isinstance(module, FP8GroupedLinear)
    return isinstance(module, QuantizedModule) and not is_linear and module.plain_class is None


def _plain_twins(model: Any) -> dict[nn.Module, Any]:
    """Where transformers' FP8 loader has replaced a module, a fresh model shows what was there."""
    lacking = {name: m for name, m in model.named_modules() if _lacks_plain_class(m)}
    if not lacking:
        return {}
    with torch.device("meta"):
        fresh = dict(type(model)(copy.deepcopy(model.config)).named_modules())
    twins = {m: fresh.get(name.replace(".base_layer", "")) for name, m in lacking.items()}
    return {m: twin for m, twin in twins.items() if twin and not isinstance(twin, QuantizedModule)}


def _adopt(module: Any, twin: Any) -> None:
    module.plain_class = type(twin)
    module.plain_is_transposed = getattr(twin, "is_transposed", False)
    for name, value in vars(twin).items():
        vars(module).setdefault(name, value)


def dequantize_model(model: Model) -> Model:
    """Turns every quantised module into the plain one that it stands for, in place.

    The weights have the model's type. They are trainable, unless the model has adapters.
    """
    modules = survey.modules_with_matrices(model)
    wholes = list(pretrained.outermost_pretrained(model))
    twins = {module: twin for whole in wholes for module, twin in _plain_twins(whole).items()}
    for name, module in modules.items():
        if _lacks_plain_class(module) and module not in twins:
            raise ValueError(f"{name or 'model'} was not made from a plain module, so has none")
        if not isinstance(module, QuantizedModule) and pretrained.holds_codes(module):
            raise ValueError(
                f"{name} is a {type(module).__name__}, which another library quantised"
            )
        if isinstance(module, QuantizedModule) and survey.is_managed(module):
            raise ValueError(f"{name} is offloaded, or sharded by FSDP; load the model whole")
    trainable = not any(map(adapters.is_adapter_layer, model.modules()))
    for module in modules.values():
        if module in twins:
            _adopt(module, twins[module])
        if isinstance(module, QuantizedModule):
            make_plain(module, trainable=trainable)
    for whole in wholes:
        whole._weight_conversions = saving.conversions(whole)
        pretrained.forget_settings(whole)
    return model
