"""Sorts a checkpoint's tensors into its layers, and checks each against its scheme."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from .files import Header
from .scheme import Expected, Scheme

# Of stacked experts, the tensors are not children of a layer but share the start of its name.
_STACK = re.compile(r"(gate_up_proj|up_proj|down_proj)(_.*)?")
_MARKS = frozenset(
    ("qweight", "qzeros", "scales", "blocks", "weight_packed", "weight_scale", "weight.absmax")
)
# Scales of a quantised cache, and of inputs that stay in 16 bits or are scaled as they come.
SPARE = re.compile(
    r"(k|v|q|kv|prob|output|input|input_global|activation)_(scale|zero_point|scale_ub)|[kv]_bias"
)


@dataclass
class Layer:
    """The tensors that stand for one matrix on disk, or for a stack of experts' matrices."""

    stem: str
    is_stack: bool
    keys: dict[str, str] = field(default_factory=dict)  # by the names that schemes know
    headers: dict[str, Header] = field(default_factory=dict)

    @property
    def plain_key(self) -> str:
        return self.stem if self.is_stack else f"{self.stem}.weight"

    @property
    def label(self) -> str:
        """The key of its largest tensor, for messages."""
        return self.keys[max(self.keys, key=lambda name: math.prod(self.headers[name][0]))]

    def is_quantised(self) -> bool:
        shape, dtype = self.headers.get("weight", ((), None))
        return (
            not _MARKS.isdisjoint(self.keys)
            or "weight_scale_inv" in self.keys
            or (len(shape) > 1 and dtype is not None and dtype.itemsize == 1)
        )

    def key_for(self, name: str) -> str:
        if not self.is_stack:
            return f"{self.stem}.{name}"
        return self.stem + (name[6:] if name.startswith("weight") else f"_{name}")

    def call(self, name: str, other_name: str) -> None:
        """Libraries that share a method's name do not always share their tensors' names."""
        if name not in self.keys and other_name in self.keys:
            self.keys[name] = self.keys.pop(other_name)
            self.headers[name] = self.headers.pop(other_name)


def _split(key: str) -> tuple[str, str, bool]:
    """The layer's stem, the tensor's name in it, and whether it is a stack."""
    stem, found, rest = key.partition(".weight.")
    if found:
        return stem, f"weight.{rest}", False
    stem, _, name = key.rpartition(".")
    if not (match := _STACK.fullmatch(name)):
        return stem, name, False
    suffix = match[2] or ""
    is_whole = suffix[1:] in ("blocks", "scales", "bias") or suffix.startswith(
        ("_weight", "_input", "_activation")
    )
    return f"{stem}.{match[1]}", suffix[1:] if is_whole else f"weight{suffix}", True


def layers_of(headers: Mapping[str, Header]) -> list[Layer]:
    layers: dict[str, Layer] = {}
    for key, header in headers.items():
        stem, name, is_stack = _split(key)
        layer = layers.get(stem) or layers.setdefault(stem, Layer(stem, is_stack))
        layer.keys[name], layer.headers[name] = key, header
    return list(layers.values())


def _long_axes(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _misfit(header: Header, wanted: Expected, count: int, is_transposed: bool) -> str | None:
    shape, dtype = header
    if wanted.dtypes is not None and dtype not in wanted.dtypes:
        return f"dtype {dtype}, but the config asks for {' or '.join(map(str, wanted.dtypes))}"
    if wanted.shape is None or math.prod(shape) == math.prod(wanted.shape) == 1:
        return None
    full = (*[count] * (count > 1), *(wanted.shape[::-1] if is_transposed else wanted.shape))
    if _long_axes(shape) != _long_axes(full):
        return f"shape {list(shape)}, but the config asks for {list(full)}"
    return None


def check(layer: Layer, scheme: Scheme, shape: tuple[int, int, int], is_transposed: bool) -> None:
    """`shape` is the number of matrices in the layer, and their N and K."""
    expected = scheme.expected(*shape[1:])
    for name, wanted in expected.items():
        if name in layer.keys:
            if misfit := _misfit(layer.headers[name], wanted, shape[0], is_transposed):
                raise ValueError(f"{layer.keys[name]} has {misfit}")
        elif wanted.is_required:
            raise ValueError(
                f"the checkpoint lacks {layer.key_for(name)}, which its config asks for "
                f"beside {layer.label}"
            )
    for name, key in layer.keys.items():
        if name not in expected and name != "bias" and not SPARE.fullmatch(name):
            raise ValueError(f"{key} is no part of the config's scheme, or of one that we can run")
