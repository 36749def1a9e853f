"""The modules that their place in a model keeps plain."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from torch import nn

from . import survey
from .adapters import base_layer, is_adapter_layer
from .pretrained import is_pretrained
from .readers import read_modules

_HEADS = ("classifier", "head", "score", "qa_outputs")
_BESIDE_EXPERTS = ("gate", "shared_expert_gate")
_ROUTER_CLASS = re.compile(r"(Router|Gating)$")


def task_heads(model: Any) -> Iterator[nn.Module]:
    """What a transformers class puts on top of its backbones."""
    if not is_pretrained(model):
        return
    if model.base_model is model:  # it does not say which part is its backbone
        heads = (child for name, child in model.named_children() if name.endswith(_HEADS))
        yield from (module for head in heads for module in head.modules())
        return
    backbones = {model.base_model, *filter(is_pretrained, model.modules())} - {model}
    inside = {module for backbone in backbones for module in backbone.modules()}
    yield from (module for module in model.modules() if module not in inside)


def _routers(parent: nn.Module) -> Iterator[nn.Module]:
    children = dict(parent.named_children())
    for name, child in children.items():
        beside_experts = name in _BESIDE_EXPERTS and "experts" in children
        if beside_experts or name == "router" or _ROUTER_CLASS.search(type(child).__name__):
            yield from child.modules()


def _adapters(parent: nn.Module) -> Iterator[nn.Module]:
    if is_adapter_layer(parent) or "modules_to_save" in parent._modules:
        yield from set(parent.modules()) - {base_layer(parent)}


def _kept_in_fp32(parent: nn.Module) -> Iterator[nn.Module]:
    for attribute in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"):
        for pattern in getattr(parent, attribute, None) or ():
            yield from (m for name, m in parent.named_modules() if survey.is_within(name, pattern))


def _output_head(parent: nn.Module) -> Iterator[nn.Module]:
    head = getattr(parent, "get_output_embeddings", lambda: None)()
    if isinstance(head, nn.Module):
        yield base_layer(head)


def modules_that_must_be_plain(model: nn.Module) -> dict[nn.Module, str]:
    read = dict.fromkeys(read_modules(model), "its parent reads the weight directly")
    tied = dict.fromkeys(survey.tied_modules(model), "its weight is tied to another module's")
    return read | tied


def spared_modules(model: nn.Module) -> dict[nn.Module, str]:
    """Each with its reason. Of several, the later one is given."""
    reasons = modules_that_must_be_plain(model)
    for find, reason in (
        (task_heads, "a task head"),
        (_routers, "a router"),
        (_kept_in_fp32, "the model keeps it in high precision"),
        (_output_head, "the output head"),
        (_adapters, "a part of an adapter"),
    ):
        for parent in model.modules():
            reasons |= dict.fromkeys(find(parent), reason)
    return reasons
