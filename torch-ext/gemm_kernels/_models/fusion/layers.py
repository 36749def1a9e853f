"""A decoder layer and the head as a step runs them.

They pass on the hidden states together with a term that is still to be added to them, so that the
next norm can do that.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor, nn

from .attention import Angles, GroupedAttention, LatentAttention, read_attention
from .cache import Pages
from .feed_forward import Dense, Sparse, read_feed_forward
from .pieces import Norm, Projection, Reader, read_norm, read_projection
from .reading import optional, part

State = tuple[Tensor, Optional[Tensor]]


def summed(state: State) -> Tensor:
    hidden, term = state
    return hidden if term is None else hidden + term


def _entering(state: State, norm: Norm) -> tuple[Tensor, Tensor, Norm | None]:
    """The hidden states, a product's input, and the norm that is left for that product to take."""
    hidden, term = state
    if term is None:
        return hidden, hidden, norm
    normed, hidden = norm(term, hidden)
    return hidden, normed, None


class FusedLayer(NamedTuple):
    before_attention: Norm
    attention: GroupedAttention | LatentAttention
    output: Projection
    after_attention: Norm | None
    before_network: Norm
    network: Dense | Sparse
    after_network: Norm | None

    def __call__(self, state: State, pages: Pages, angles: Angles) -> State:
        hidden, x, norm = _entering(state, self.before_attention)
        heads = self.attention(x, norm, pages, angles)
        if self.after_attention:
            state = hidden, self.after_attention(self.output(heads))
        else:
            state = self.output(heads, residual=hidden), None
        hidden, x, norm = _entering(state, self.before_network)
        if isinstance(self.network, Dense) and not self.after_network:
            return self.network(x, norm, hidden), None
        term = self.network(x, norm, None)
        return hidden, self.after_network(term) if self.after_network else term


def read_layer(reader: Reader, module: Any, window: int | None) -> FusedLayer:
    def norm(name: str) -> Norm:
        return read_norm(reader, part(module, name))

    attention, second = part(module, "self_attn"), norm("post_attention_layernorm")
    norms_results = optional(module, "pre_feedforward_layernorm") is not None
    return FusedLayer(
        norm("input_layernorm"),
        read_attention(reader, attention, window),
        read_projection(reader, part(attention, "o_proj")),
        second if norms_results else None,
        norm("pre_feedforward_layernorm") if norms_results else second,
        read_feed_forward(reader, part(module, "mlp")),
        norm("post_feedforward_layernorm") if norms_results else None,
    )


class Given(NamedTuple):
    """What transformers would hand to its own layers."""

    cache_name: str
    cache: Any
    is_seen: Tensor  # [batch, length] of the prompt
    positions: Tensor


class OriginalLayer(NamedTuple):
    module: nn.Module
    window: int | None
    hidden_states: Callable[[Any], Tensor]  # picks them from the module's result

    def _mask(self, hidden: Tensor, past: Any, given: Given) -> Tensor | None:
        if getattr(past, "keys", None) is None:  # it has no attention
            return None
        length, held = past.get_seq_length() + 1, past.keys.shape[2] + 1
        is_seen = nn.functional.pad(given.is_seen, (0, length - given.is_seen.shape[1]), value=True)
        mask = torch.zeros_like(is_seen, dtype=hidden.dtype)
        mask.masked_fill_(~is_seen, torch.finfo(hidden.dtype).min)
        if self.window:
            mask[:, : -self.window] = torch.finfo(hidden.dtype).min
        return mask[:, None, None, -held:].contiguous()

    def __call__(self, state: State, index: int, given: Given, tables: Any) -> State:
        hidden = summed(state)
        result = self.module(
            hidden,
            attention_mask=self._mask(hidden, given.cache.layers[index], given),
            position_ids=given.positions,
            position_embeddings=tables,
            use_cache=True,
            **{given.cache_name: given.cache},
        )
        return self.hidden_states(result), None


class Head(NamedTuple):
    norm: Norm
    words: Projection
    cap: float | None

    def __call__(self, state: State) -> Tensor:
        _, x, norm = _entering(state, self.norm)
        logits = self.words(x, norm)[:, 0]
        return (logits / self.cap).tanh() * self.cap if self.cap else logits


def read_head(reader: Reader, model: Any, norm: nn.Module, is_skipped: bool) -> Head:
    module = part(model, "lm_head")
    words = Projection((module,)) if is_skipped else read_projection(reader, module)
    cap = getattr(model.config, "final_logit_softcapping", None)
    return Head(read_norm(reader, norm), words, cap)
