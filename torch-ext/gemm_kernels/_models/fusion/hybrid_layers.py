"""The layers and the head of state-space and hybrid models, as a step runs them.

A layer is a series of blocks. Each adds one or more branches to the hidden states that it got.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .attention import Angles, GroupedAttention, read_grouped
from .cache import Cache
from .hybrid_networks import Network, read_network, read_routed
from .layers import Head, State, summed
from .pieces import Norm, Projection, Reader, read_norm, read_projection
from .reading import UnfitError, optional, part
from .recurrence import Mamba, Mamba2, read_mixer


class Mixing(NamedTuple):
    """The part of a layer that looks at earlier tokens."""

    mixer: GroupedAttention | Mamba | Mamba2
    output: Projection


class Branch(NamedTuple):
    norm: Norm
    body: Mixing | Network
    factor: float  # of its result


class HybridLayer(NamedTuple):
    blocks: tuple[tuple[Branch, ...], ...]
    narrow_type: torch.dtype | None  # of the branches, if the hidden states are kept in fp32

    def mixers(self) -> Iterator[GroupedAttention | Mamba | Mamba2]:
        bodies = (branch.body for block in self.blocks for branch in block)
        return (body.mixer for body in bodies if isinstance(body, Mixing))

    def __call__(self, state: State, cache: Cache, index: int, angles: Angles | None) -> State:
        hidden = summed(state)
        for block in self.blocks:
            x = hidden
            if self.narrow_type:
                x, hidden = hidden.to(self.narrow_type), hidden.float()
            for norm, body, factor in block:
                residual = hidden if factor == 1 and hidden.dtype == x.dtype else None
                if not isinstance(body, Mixing):
                    result = body(x, norm, residual)
                elif isinstance(body.mixer, GroupedAttention):
                    heads = body.mixer(x, norm, cache.pages(index), angles)
                    result = body.output(heads, residual=residual)
                else:
                    channels = body.mixer(x, norm, cache.states[index])
                    result = body.output(channels, residual=residual)
                hidden = hidden.add(result, alpha=factor) if residual is None else result
        return hidden, None


def _factor(module: nn.Module, name: str) -> float:
    return float(optional(module, name, 1.0))


def _scaled(reader: Reader, norm: Norm, factor: float) -> Norm:
    """A factor after a norm costs no kernel in its weight."""
    if factor == 1:
        return norm
    reader.copies.append(weight := (norm.weight.float() + norm.offset) * factor)
    return Norm(weight, norm.eps, 0.0)


def _read_branch(reader: Reader, layer: Any, norm: Norm, module: Any) -> Branch:
    body: Mixing | Network
    if optional(module, "A_log") is not None:
        body = Mixing(read_mixer(reader, module), read_projection(reader, module.out_proj))
        before, after = _factor(module, "ssm_in_multiplier"), _factor(layer, "ssm_out_multiplier")
    elif optional(module, "o_proj") is not None:
        attention = read_grouped(reader, module, None)
        attention = attention._replace(key_factor=_factor(module, "key_multiplier"))
        body = Mixing(attention, read_projection(reader, module.o_proj))
        before = _factor(layer, "attention_in_multiplier")
        after = _factor(layer, "attn_out_multiplier")
    else:
        routed = optional(layer, "block_sparse_moe")  # Granite's, beside its shared network
        body = (
            read_network(reader, module) if routed is None else read_routed(reader, routed, module)
        )
        before, after = 1.0, _factor(module, "down_multiplier")
    return Branch(
        _scaled(reader, norm, before), body, after * _factor(layer, "residual_multiplier")
    )


def read_hybrid_layer(reader: Reader, module: Any, window: int | None) -> HybridLayer:
    def block(norm: nn.Module, *members: nn.Module | None) -> tuple[Branch, ...]:
        shared = read_norm(reader, norm)
        return tuple(_read_branch(reader, module, shared, m) for m in members if m is not None)

    if window is not None:
        raise UnfitError("it attends in a window, beside state-space layers")
    first = part(module, "norm", "input_layernorm")
    blocks = [block(first, *(optional(module, name) for name in ("mixer", "mamba", "self_attn")))]
    if optional(module, "mixer") is None:
        second = part(module, "pre_ff_layernorm", "post_attention_layernorm")
        blocks.append(block(second, part(module, "feed_forward", "shared_mlp")))
    is_wide = optional(module, "residual_in_fp32", False)
    return HybridLayer(tuple(blocks), first.weight.dtype if is_wide else None)


class HybridHead(NamedTuple):
    head: Head
    factor: float

    def __call__(self, state: State) -> Tensor:
        hidden = summed(state).to(self.head.norm.weight.dtype)  # it may come in fp32
        logits = self.head((hidden, None))
        return logits if self.factor == 1 else logits * self.factor


def hybrid_head(head: Head, model: Any, decoder: Any) -> HybridHead:
    factor = _factor(decoder, "lm_head_multiplier") / getattr(model.config, "logits_scaling", 1.0)
    return HybridHead(head, factor)
