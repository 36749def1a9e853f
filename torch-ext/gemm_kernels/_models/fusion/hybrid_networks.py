"""The feed-forward networks of hybrid models, where they differ from a transformer's."""

from __future__ import annotations

from typing import Any, NamedTuple, Union

from torch import Tensor, nn

from ..._quantize.activations import activate
from .feed_forward import (
    Dense,
    Experts,
    Router,
    read_activation,
    read_dense,
    read_experts,
    read_router,
)
from .pieces import Norm, Projection, Reader, read_projection
from .reading import is_linear, optional, part


class Ungated(NamedTuple):
    """Nemotron-H's."""

    up: Projection
    down: Projection
    activation: str

    def __call__(self, x: Tensor, norm: Norm | None, residual: Tensor | None) -> Tensor:
        return self.down(self.up(x, norm, self.activation, is_gated=False), residual=residual)


class ScaledGate(NamedTuple):
    """Falcon-H1's, which multiplies the gate before its activation."""

    dense: Dense
    factor: float

    def __call__(self, x: Tensor, norm: Norm | None, residual: Tensor | None) -> Tensor:
        gate, up = self.dense.gate_up(x, norm).chunk(2, -1)
        inner = activate(self.dense.activation, gate * self.factor) * up
        return self.dense.down(inner, residual=residual)


class Routed(NamedTuple):
    router: Router
    experts: Experts | nn.Module
    latent: tuple[Projection, Projection] | None  # into the experts' own width, and back
    shared: Dense | Ungated | None

    def __call__(self, x: Tensor, norm: Norm | None, residual: Tensor | None) -> Tensor:
        x = norm(x) if norm else x
        rows = x.flatten(0, 1)
        ids, weights = self.router(rows)
        if isinstance(self.experts, nn.Module):
            ids, weights = ids.long(), weights.to(x.dtype)
        if self.latent:
            routed = self.latent[1](self.experts(self.latent[0](rows), ids, weights)).view_as(x)
        else:
            routed = self.experts(rows, ids, weights).view_as(x)
        total: Tensor = routed if residual is None else residual + routed
        return self.shared(x, None, total) if self.shared else total


Network = Union[Dense, Ungated, ScaledGate, Routed]


def _read_plain(reader: Reader, module: Any) -> Dense | Ungated:
    if optional(module, "gate_proj") is not None:
        return read_dense(reader, module)
    first = read_projection(reader, part(module, "up_proj", "input_linear"))
    down = read_projection(reader, part(module, "down_proj", "output_linear"))
    activation = read_activation(reader, part(module, "act_fn", "activation"))
    is_gated = optional(module, "input_linear") is not None  # Granite's holds both halves
    return (Dense if is_gated else Ungated)(first, down, activation)


def read_routed(reader: Reader, module: Any, shared: Any) -> Routed:
    experts, latent = part(module, "experts"), None
    narrowing = optional(module, "fc1_latent_proj")
    if narrowing is not None and is_linear(narrowing):
        latent = read_projection(reader, narrowing), read_projection(reader, module.fc2_latent_proj)
    router = read_router(part(module, "gate", "router"))
    if type(module).__name__.startswith("Jamba"):  # no attribute tells
        router = router._replace(normalize=False)
    return Routed(
        router,
        read_experts(reader, experts, is_gated=optional(experts, "up_proj") is None),
        latent,
        None if shared is None else _read_plain(reader, shared),
    )


def read_network(reader: Reader, module: Any) -> Network:
    if optional(module, "experts") is not None:
        return read_routed(reader, module, optional(module, "shared_experts"))
    factor = float(optional(module, "gate_multiplier", 1.0))
    if factor != 1:
        return ScaledGate(read_dense(reader, module), factor)
    return _read_plain(reader, module)
