"""Builds a tiny random model of an architecture, and finds inputs that it runs on."""

import importlib.util
import re
from typing import NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from .. import support
from . import configs, inputs

WIDTH = 192  # a block and a half
MOST_PARAMETERS = 60_000_000
# The most complete first. The base model comes last.
_TASKS = (
    "TEXT_TO_WAVEFORM",
    "MULTIMODAL_LM",
    "IMAGE_TEXT_TO_TEXT",
    "SPEECH_SEQ_2_SEQ",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "MASKED_LM",
    "CAUSAL_LM",
    "CTC",
    "OBJECT_DETECTION",
    "IMAGE_CLASSIFICATION",
    "SEMANTIC_SEGMENTATION",
    "DEPTH_ESTIMATION",
)


class Unbuildable(Exception):
    pass


class NoModel(Unbuildable):
    pass


class Tiny(NamedTuple):
    model: nn.Module
    inputs: dict | None
    why_no_inputs: str = ""


def describe(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def model_class(kind):
    transformers = support.transformers()
    auto = importlib.import_module("transformers.models.auto.modeling_auto")
    for task in (*(f"MODEL_FOR_{task}" for task in _TASKS), "MODEL"):
        name = getattr(auto, f"{task}_MAPPING_NAMES", {}).get(kind)
        if name and (
            found := getattr(transformers, name if isinstance(name, str) else name[0], None)
        ):
            return found
    config_class = transformers.CONFIG_MAPPING[kind]
    module = config_class.__module__.replace(".configuration_", ".modeling_")
    classes = [
        each
        for each in (
            vars(importlib.import_module(module)) if importlib.util.find_spec(module) else {}
        ).values()
        if isinstance(each, type)
        and getattr(each, "config_class", None) is config_class
        and each.forward is not nn.Module.forward
    ]
    if not classes:
        raise NoModel("no model class takes this config")
    return classes[-1]


@torch.no_grad()
def outputs(model, given):
    """Every floating-point tensor that the model returns."""
    torch.manual_seed(0)
    results = tree_leaves(model(**{name: value.clone() for name, value in given.items()}))
    return [t for t in results if isinstance(t, torch.Tensor) and t.is_floating_point()]


@torch.no_grad()
def _randomize(model):
    """Lets every layer count in the result, and makes each block's scale unlike its neighbours'."""
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if not weight.is_floating_point() or not weight.numel():
                continue
            if (
                weight.dim() > 1
                and (isinstance(module, nn.Linear) or hasattr(module, "has_gate"))
                and "bias" not in name
            ):
                rows, cols = (torch.arange(size) // 128 for size in weight.shape[-2:])
                sizes = 2.0 ** ((rows[:, None] + 2 * cols) % 3 - 1)
                sizes = sizes * (0.5 + torch.rand(*weight.shape[:-2], 1, 1))
                weight.copy_(torch.randn(weight.shape) * sizes * 0.6 / weight.shape[-1] ** 0.5)
            elif not weight.abs().max() > 1e-3:  # zeros, as in biases and closed gates
                weight.normal_(std=0.1 if weight.dim() < 2 else 0.02)


def _dtypes(cls, config):
    """The types to try, for a model that turns out small enough on the meta device."""
    with torch.device("meta"):
        model = cls._from_config(config)
    if (size := sum(weight.numel() for weight in model.parameters())) > MOST_PARAMETERS:
        raise Unbuildable(f"{size:,} parameters are too many")
    is_convolutional = sum(isinstance(m, nn.modules.conv._ConvNd) for m in model.modules()) > 4
    # Many CPUs take minutes over convolutions in bf16.
    return [torch.float32] if is_convolutional else [torch.bfloat16, torch.float32]


def _instance(cls, config, dtype):
    torch.manual_seed(0)
    model = cls._from_config(config, dtype=dtype).eval()
    _randomize(model)
    return model


def _working_inputs(model, errors):
    for candidate in inputs.candidates(model):
        given = inputs.placed(candidate, model)
        try:
            results = outputs(model, given)
            if results and not any(result.isnan().any() for result in results):
                return given
            errors.append("it returns no numbers")
        except Exception as error:
            errors.append(describe(error))
    return None


def _models(kind, width, errors):
    cls = model_class(kind)
    for recipe in configs.recipes(support.transformers().CONFIG_MAPPING[kind], width):
        try:
            for dtype in _dtypes(cls, recipe()):
                yield _instance(cls, recipe(), dtype)
                if not re.search("BFloat16|dtype|no numbers", "".join(errors)):
                    break
        except Exception as error:
            errors.append(describe(error))


def build(kind, device="cpu", width=WIDTH):
    """The first recipe that runs, or else the first that builds."""
    errors, fallback = [], None
    for model in _models(kind, width, errors):
        errors.clear()
        if given := _working_inputs(model.to(device), errors):
            return Tiny(model, given)
        fallback = fallback or Tiny(model, None, errors[0] if errors else "none are known")
        if all("required positional" in error for error in errors):  # no other size will help
            break
    if fallback is None:
        raise Unbuildable(errors[0])
    return fallback
