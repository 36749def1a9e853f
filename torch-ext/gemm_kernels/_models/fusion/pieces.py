"""The norms and products of a step, and how they are read from modules.

A step is a tree of tuples with tensors and numbers as its leaves, so two steps can be compared. A
module as a leaf is called as it is, which rules out a graph.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._base import modes
from ..._gemm.linear import gate_halves, linear
from ..._quantize.activations import activate
from ..._quantize.norms import rms_norm
from ..._quantize.operand import Parts, parts_of
from ..modules import FP8Linear, QuantizedLinear
from .joining import joined
from .reading import UnfitError, glue_of, is_linear, is_ordinary, is_watched, part, traits_of


@dataclass
class Reader:
    """What the reading of one step shares."""

    found: dict[Any, Any]  # by `once`, and kept from call to call
    copies: list[Tensor] = field(default_factory=list)  # made from weights, anew for each step

    def once(self, find: Callable[[Any], Any], module: nn.Module) -> Any:
        """For what is found by trying a module, and is the same for all of its kind."""
        key = find, *map(traits_of, glue_of(module))
        if key not in self.found:
            self.found[key] = find(module)
        return self.found[key]


class Norm(NamedTuple):
    weight: Tensor
    eps: float
    offset: float

    def __call__(self, x: Tensor, residual: Any = None) -> Any:
        return rms_norm(x, self.weight, eps=self.eps, weight_offset=self.offset, residual=residual)


def _weight_offset(module: Any) -> float:
    """What the module gives for a weight of zeros."""
    zeros = torch.zeros(module.weight.shape, dtype=torch.float32, device="cpu")
    zeroed = object.__new__(type(module))
    zeroed.__dict__.update(module.__dict__, _parameters={**module._parameters, "weight": zeros})
    return float(type(module).forward(zeroed, zeros + 1).mean().round())


def read_norm(reader: Reader, module: nn.Module) -> Norm:
    weight, eps = part(module, "weight"), part(module, "variance_epsilon", "eps")
    if len(module._parameters) > 1 or weight.dim() != 1:
        raise UnfitError(f"{type(module).__name__} is no RMS norm")
    return Norm(weight, float(eps), reader.once(_weight_offset, module))


class Weights(NamedTuple):
    matrix: Parts
    bias: Tensor | None
    input_scale: Tensor | None

    def __call__(self, x: Tensor, **steps: Any) -> Tensor:
        return linear(x, self.matrix.pair(), self.bias, input_scale=self.input_scale, **steps)


class Projection(NamedTuple):
    """Linear layers that share an input. Their results lie side by side."""

    parts: tuple[Weights | nn.Module, ...]

    def __call__(
        self,
        x: Tensor,
        norm: Norm | None = None,
        activation: str | None = None,
        residual: Tensor | None = None,
        is_gated: bool = True,
    ) -> Tensor:
        if len(self.parts) == 1 and isinstance(self.parts[0], Weights):
            before = dict(zip(("norm_weight", "norm_eps", "norm_offset"), norm or ()))
            gated = is_gated and bool(activation)
            return self.parts[0](x, **before, activation=activation, gated=gated, residual=residual)
        x = norm(x) if norm else x
        sums = torch.cat([each(x) for each in self.parts], -1)
        if activation:
            return (gate_halves if is_gated else activate)(activation, sums)
        return sums if residual is None else residual + sums


def has_readable_weights(module: Any) -> bool:
    if is_watched(module) or not is_ordinary(module._parameters.get("weight")):
        return False
    if type(module) is nn.Linear:  # on the CPU, torch's product is far quicker than our reference
        return module.weight.is_cuda and module.weight.dtype in modes.PLAIN_TYPES
    if type(module) not in (FP8Linear, QuantizedLinear) or module._loans:
        return False
    return module.product_dtype is None or module.compute_dtype.itemsize == 2  # or it casts inputs


def _weights_of(module: Any) -> Weights:
    if type(module) is nn.Linear:
        return Weights(parts_of("weight", module.weight), module.bias, None)
    matrix = parts_of("weight", module.operand("weight"))
    return Weights(matrix, module.bias, module.activation_scale)


def read_projection(reader: Reader, *modules: nn.Module) -> Projection:
    for module in modules:
        if not is_linear(module):
            raise UnfitError(f"{type(module).__name__} is no linear layer")
    readable = [has_readable_weights(module) for module in modules]
    if len(modules) > 1 and all(readable):
        whole = joined(modules, reader.copies)
        if whole is not None:
            return Projection((_weights_of(whole),))
    return Projection(tuple(_weights_of(m) if own else m for m, own in zip(modules, readable)))
