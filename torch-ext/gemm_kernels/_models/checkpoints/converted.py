"""Lays a converted model out as compressed-tensors would, or for NF4 as bitsandbytes would."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._quantize.packed import Packed
from .. import layout, matrices, pretrained, saving, survey
from ..base import QuantizedModule
from ..fp8 import FP8Module
from ..packed import PackedModule
from . import compressed
from .elements import Bytes, DividedNvfp4, Mxfp4
from .imported import BitsAndBytes, PackedIntegers
from .layers import Layer
from .places import Places
from .plan import Source, Target, Transfer, target_of
from .scheme import Scheme


class Layout(NamedTuple):
    transfers: list[Transfer]
    settings: dict[str, Any] | None


def is_nf4(module: Any) -> bool:
    return isinstance(module, PackedModule) and ("nf4", 0) in module.forms.values()


def _scheme_of(module: Any, name: str) -> Scheme | None:
    """None for what no conversion makes, which is written plain."""
    if getattr(module, "activation_scale", None) is not None:
        return None
    *_, rows, depth = module.shape_of(name)
    if isinstance(module, FP8Module):
        block = module.block_size or (None, None)
        rows //= 2 if name == "gate_up_proj" else 1
        is_whole = all(side is None or size % side == 0 for size, side in zip((rows, depth), block))
        return Bytes("e4m3", tuple(block), "dynamic") if is_whole else None  # type: ignore[arg-type]
    terms = {f: module._buffers.get(f"{name}_{f}") for f in ("scale", "zero_point", "order")}
    format, groups = module.forms[name][0], terms["scale"].shape[-1]
    group = matrices.side_of(groups, depth)
    if terms["zero_point"] is not None or terms["order"] is not None or depth % group:
        return None
    if module.code_dtype != torch.uint8:
        return Bytes(format, (1, None), "dynamic") if groups == 1 else None
    schemes: dict[str, Scheme] = {
        "int4": PackedIntegers(4, group),
        "mxfp4": Mxfp4(),
        "nvfp4": DividedNvfp4(),
        **({"nf4": BitsAndBytes("nf4", False)} if group <= 64 else {}),
    }
    return schemes.get(format)


class _Names:
    """What `save_pretrained` calls a model's matrices on disk."""

    def __init__(self, model: Any) -> None:
        self.model, self.steps = model, saving.conversions(model)
        self.places = Places(model, self.steps)
        undone = [step.reverse_transform() for step in reversed(self.steps)]
        self.renamings = [step for step in undone if not hasattr(step, "operations")]
        self.rearranging = [(s, s.reverse_transform()) for s in layout.rearranging_steps(model)]

    def stem(self, key: str) -> str:
        return pretrained.renamed(key, self.renamings).removesuffix(".weight")

    def of_layers(self, target: Target) -> list[str]:
        """In the order of the rows. There are none if loading does more than stack them."""
        steps = [step for step, undo in self.rearranging if undo.rename_source_key(target.key)[1]]
        module = target.module
        if isinstance(module, nn.Linear):
            stem = self.stem(target.key)
            is_found = self.places.new_name(f"{stem}.weight_scale") == f"{target.key}_scale"
            return [stem] if is_found and not steps else []
        is_usual = not (module.interleaved or target.is_transposed or module.has_bias)
        if not (is_usual and steps and layout.is_stacking(steps[0])):
            return []
        empty = torch.empty(target.shape, device="meta")
        keys = saving.unstacked(self.model, steps[:1], target.key, empty)
        return [self.stem(k) for k in sorted(keys, key=lambda k: int(k.split(".")[-3]))]

    def of_plain(self, name: str, module: Any) -> list[str]:
        """Entries of compressed-tensors' `ignore` for a module that is written plain."""
        if "weight" not in module._parameters:
            if any(isinstance(m, QuantizedModule) for m in module.modules() if m is not module):
                return []
            stems = dict.fromkeys([name, self.stem(f"{name}.weight")])
            return [f"re:{re.escape(stem)}\\." for stem in stems]
        shape = module.shape_of("weight") if isinstance(module, QuantizedModule) else None
        empty = torch.empty(shape or module.weight.shape, device="meta")
        keys = saving.unstacked(self.model, self.steps, f"{name}.weight", empty)
        return [name, *(key.removesuffix(".weight") for key in keys)]


def _transfers(names: _Names, name: str, module: Any) -> list[Transfer]:
    transfers = []
    for matrix in module.MATRICES:
        target, scheme = target_of(names.model, f"{name}.{matrix}"), _scheme_of(module, matrix)
        stems = names.of_layers(target)
        # transformers reads bitsandbytes' layout only into linear layers.
        if scheme is None or not stems or (is_nf4(module) and matrix != "weight"):
            return []
        count, rows, depth = target.shape
        shape = 1, count * rows // len(stems), depth
        expected = scheme.expected(*shape[1:])
        sources = [
            Source(Layer(stem, False, {n: f"{stem}.{n}" for n in expected}), scheme, shape, False)
            for stem in stems
        ]
        transfers.append(Transfer(sources, [target], False))
    return transfers


def _compressed_settings(names: _Names, transfers: list[Transfer]) -> dict[str, Any]:
    layers: dict[Scheme, list[str]] = {}
    # transformers dequantises all experts by the first group.
    for sources, (target,), _ in sorted(transfers, key=lambda each: -len(each.sources)):
        own = [target.name] if target.matrix == "weight" else []
        entries = dict.fromkeys([*own, *(source.layer.stem for source in sources)])
        layers.setdefault(sources[0].scheme, []).extend(entries)
    written = {transfer.targets[0].name for transfer in transfers}
    plain = [
        entry
        for name, module in names.model.named_modules(remove_duplicate=False)
        if name not in written
        and survey.has_matrix(module)
        and not isinstance(module, nn.Embedding)
        for entry in names.of_plain(name, module)
    ]
    heads = [name for name in pretrained.OTHER_HEADS if name not in written]
    return compressed.settings_for(layers, dict.fromkeys([*plain, *heads]))


def _nf4_settings(model: Any, transfers: list[Transfer]) -> dict[str, Any]:
    targets = [transfer.targets[0] for transfer in transfers]
    return {
        "quant_method": "bitsandbytes",
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": False,
        "bnb_4bit_quant_storage": "uint8",
        "bnb_4bit_compute_dtype": str(targets[0].module.compute_dtype).removeprefix("torch."),
        "llm_int8_skip_modules": pretrained.exceptions(model, [each.name for each in targets]),
    }


def layout_of(model: Any) -> Layout:
    modules = list(model.named_modules(remove_duplicate=False))
    uses, names = Counter(module for _, module in modules), _Names(model)
    transfers = [
        transfer
        for name, module in modules
        if isinstance(module, QuantizedModule) and uses[module] == 1
        for transfer in _transfers(names, name, module)
    ]
    if nf4 := [transfer for transfer in transfers if is_nf4(transfer.targets[0].module)]:
        return Layout(nf4, _nf4_settings(model, nf4))
    return Layout(transfers, _compressed_settings(names, transfers) if transfers else None)


def companions(transfer: Transfer, weight: Packed) -> dict[str, Tensor]:
    """The small tensors, which a loaded model has kept."""
    count, rows, _ = weight.shape
    state: dict[str, Tensor] = {}
    for index, (layer, scheme, (_, height, depth), _) in enumerate(transfer.sources):
        own = {}
        if isinstance(scheme, PackedIntegers):
            own = {"weight_shape": torch.tensor([height, depth])}
        elif isinstance(scheme, BitsAndBytes):
            own = scheme.companions(height, depth, transfer.targets[0].module.compute_dtype)
        elif isinstance(scheme, DividedNvfp4):
            assert weight.global_scale is not None
            factor = weight.global_scale.expand(count, rows, 1)[divmod(index * height, rows)]
            own = {scheme.GLOBAL_SCALE: factor.cpu().reciprocal()}
        state |= {layer.keys[name]: tensor for name, tensor in own.items()}
    return state


def describe(model: Any) -> None:
    vars(model)[pretrained.ORIGIN] = None
    vars(model.config).pop("quantization_config", None)
    if settings := layout_of(model).settings:
        model.config.quantization_config = settings
