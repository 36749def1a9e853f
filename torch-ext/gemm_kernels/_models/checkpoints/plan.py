"""Matches a checkpoint's layers with a model's matrices, and checks them, from headers alone."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from ..base import QuantizedModule
from .elements import Bytes
from .layers import Layer, check
from .method import Method
from .places import Place, Places
from .scheme import Plain, Scheme

_TRANSPOSED_CLASSES = ("Conv1D", "Llama4TextExperts")
_IN_A_LAYER = re.compile(r"\.\d+\.")


class Target(NamedTuple):
    name: str  # of the module
    module: Any
    matrix: str
    shape: tuple[int, int, int]  # the number of matrices, and their N and K
    is_transposed: bool  # in the plain module

    @property
    def key(self) -> str:
        return f"{self.name}.{self.matrix}"

    @property
    def bias(self) -> str:
        return "bias" if self.matrix == "weight" else f"{self.matrix}_bias"


class Source(NamedTuple):
    layer: Layer
    scheme: Scheme
    shape: tuple[int, int, int]
    is_transposed: bool


class Transfer(NamedTuple):
    """The rows of all sources, one after the other, are those of all targets."""

    sources: list[Source]
    targets: list[Target]
    interleaves: bool  # but gate's and up's rows alternate in the target

    def is_plain(self) -> bool:
        return all(isinstance(source.scheme, Plain) for source in self.sources)


def target_of(model: nn.Module, key: str) -> Target:
    name, _, matrix = key.rpartition(".")
    module: Any = model.get_submodule(name)
    if isinstance(module, QuantizedModule):
        shape, is_transposed = module.shape_of(matrix), bool(module.plain_is_transposed)
    else:
        shape = getattr(module, matrix).shape
        is_transposed = getattr(
            module, "is_transposed", type(module).__name__ in _TRANSPOSED_CLASSES
        )
        shape = (*shape[:-2], *shape[:-3:-1]) if is_transposed else shape
    if len(shape) not in (2, 3):
        raise ValueError(f"the checkpoint quantises {key}, which is not a matrix")
    return Target(name, module, matrix, (*(1, *shape)[-3:],), is_transposed)  # type: ignore[arg-type]


def _about(layer: Layer, ask: Callable[[list[str]], Any], places: Places) -> Any:
    names = [layer.stem, places.new_name(layer.plain_key).removesuffix(".weight")]
    try:
        return ask(names)
    except ValueError as error:
        raise ValueError(f"{layer.label} {error}") from None


def _scheme(layer: Layer, method: Method | None, places: Places) -> Scheme:
    if not layer.is_quantised():
        return Plain()
    if method is None:
        raise ValueError(f"{layer.label} is quantised, but the config has no quantization_config")
    scheme: Scheme = _about(layer, method.scheme, places)
    if isinstance(scheme, Bytes):
        layer.call(scheme.scale_name, "weight_scale")
        layer.call(scheme.input_scale_name, "input_scale")
    return scheme


def _part_rows(target: Target, place: Place, layer: Layer, scheme: Scheme) -> int:
    """Of one of the layers that a target is made of. Only q, k and v differ in their rows."""
    if place.expert is not None or place.parts == 1:
        return target.shape[1] // place.parts
    shape, dtype = layer.headers.get(scheme.CODES, ((), torch.uint8))
    return math.prod(shape) * dtype.itemsize * 8 // scheme.stored_bits(dtype) // target.shape[2]


def _require_every_part(found: list[tuple[Place, Layer]], target: Target) -> None:
    place, layer = found[0]
    experts: Any = [None] if place.expert is None else range(target.shape[0])
    wanted = [(expert, part) for expert in experts for part in range(place.parts)]
    given = [(each.expert, each.part) for each, _ in found]
    if given != wanted:
        expert, part = min(set(wanted) ^ set(given), default=given[0])
        which = f"part {part + 1} of {place.parts}" + f" of expert {expert}" * (expert is not None)
        raise ValueError(
            f"{target.key} is made of {len(wanted)} layers such as {layer.label}, but the "
            f"checkpoint has {len(given)}, and differs at {which}"
        )


def _transfer(
    model: nn.Module, found: list[tuple[Place, Layer]], method: Method | None, places: Places
) -> Transfer:
    found.sort(key=lambda each: (each[0].expert or 0, each[0].part))
    if steps := found[0][0].other_steps:
        raise ValueError(
            f"{found[0][1].label} is quantised, but transformers rearranges it with "
            f"{' and '.join(steps)}, which gemm-kernels cannot follow"
        )
    targets = [target_of(model, key) for key in found[0][0].targets]
    first, all_rows = targets[0], sum(target.shape[1] for target in targets)
    _require_every_part(found, first)
    sources, checked = [], set()
    for place, layer in found:
        scheme = _scheme(layer, method, places)
        rows = all_rows if len(targets) > 1 else _part_rows(first, place, layer, scheme)
        shape = (first.shape[0] if place.expert is None else 1), rows, first.shape[2]
        stored = layer.headers.get("weight", ((), None))[0]
        is_transposed = isinstance(scheme, (Plain, Bytes)) and place.expert is None
        if is_transposed:
            is_square = rows == shape[2]
            is_transposed = first.is_transposed if is_square else stored[-2:] == shape[:0:-1]
            is_transposed &= layer.is_stack or first.is_transposed
        if (
            form := (scheme, shape, *sorted(layer.headers.items(), key=lambda i: i[0]))
        ) not in checked:
            check(layer, scheme, shape, is_transposed)
            checked.add(form)
        sources.append(Source(layer, scheme, shape, is_transposed))
    if sum(source.shape[0] * source.shape[1] for source in sources) != first.shape[0] * all_rows:
        labels = ", ".join(layer.label for _, layer in found[:3])
        raise ValueError(f"the rows of {labels} do not add up to those of {first.key}")
    is_in_halves = found[0][0].expert is not None and found[0][0].parts == 2
    interleaves = is_in_halves and not getattr(first.module, "is_concatenated", True)
    return Transfer(sources, targets, interleaves)


def _matrices_in_layers(model: Any) -> Iterator[str]:
    tied = getattr(model, "all_tied_weights_keys", None) or ()
    for name, module in model.named_modules():
        for matrix, weight in module.named_parameters(recurse=False):
            is_matrix = isinstance(module, nn.Linear) or "down_proj" in module._parameters
            key = f"{name}.{matrix}"
            if is_matrix and weight.dim() > 1 and "bias" not in matrix and key not in tied:
                yield from [key] if _IN_A_LAYER.search(key) else []


def _require_nothing_lost(
    model: Any,
    places: Places,
    layers: Iterable[Layer],
    covered: Collection[str],
    homeless: list[Layer],
) -> None:
    """transformers would only warn, and run with random weights or without a step."""
    modules = {name for name, _ in model.named_modules()}
    for layer in homeless:
        parent = places.new_name(layer.plain_key).removesuffix(".weight").rpartition(".")[0]
        if _IN_A_LAYER.search(parent + ".") and {parent, parent.partition(".")[2]} & modules:
            raise ValueError(f"{layer.label} has no place in {type(model).__name__}")
    missing = [key for key in _matrices_in_layers(model) if key not in covered]
    # A plain matrix need not be called a weight on disk.
    keys = [key for layer in layers for key in layer.keys.values()] if missing else []
    others = {target for key in keys for target in places.targets(key)}
    for key in missing:
        if key not in others:
            raise ValueError(f"the checkpoint has no tensor for {key}")


def plan(
    model: Any,
    places: Places,
    layers: Collection[Layer],
    method: Method | None,
    wanted: Collection[str] = (),
    is_whole: bool = True,
    hidden: Collection[str] = (),
) -> list[Transfer]:
    """For each module that has a quantised matrix, that transformers cannot fill, or is `wanted`.

    `is_whole` tells that `layers` are those of the entire checkpoint. transformers does not see
    the `hidden` keys.
    """
    found: dict[tuple[str, ...], list[tuple[Place, Layer]]] = {}
    homeless, ours = [], set(wanted)
    for layer in layers:
        is_quantised = layer.is_quantised() and (method is not None or "scales" not in layer.keys)
        if not is_quantised and len(layer.headers.get("weight", ((), None))[0]) < 2:
            continue
        is_ours = is_quantised or layer.plain_key in hidden
        if (place := places.of(layer)) is None:
            homeless += [layer] * is_ours
            continue
        found.setdefault(place.targets, []).append((place, layer))
        names = {key.rpartition(".")[0] for key in place.targets}
        if is_ours or place.is_foreign:
            ours |= names
        elif place.other_steps:
            ours -= names
        elif method and is_whole and _IN_A_LAYER.search(layer.stem):
            is_linear = type(model.get_submodule(min(names))) is nn.Linear
            if is_linear or place.expert is not None:
                _about(layer, method.check_plain, places)
    transfers = [
        _transfer(model, parts, method, places)
        for targets, parts in found.items()
        if any(key.rpartition(".")[0] in ours for key in targets)
    ]
    if (method or hidden) and is_whole:
        _require_nothing_lost(
            model, places, layers, {key for keys in found for key in keys}, homeless
        )
    return transfers
