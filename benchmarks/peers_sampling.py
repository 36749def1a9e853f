"""FlashInfer's ways from logits to ids. A name's part after "/" is the way."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from .timing import Contender

_OFFSET_PER_CALL = 1 << 20  # more random numbers than a row uses


class Filters(NamedTuple):
    """The settings of `sample`. Here `min_p` comes with no other filter."""

    temperature: float
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None


def _flashinfer() -> Any:
    return importlib.import_module("flashinfer")


def _randomness(call: int) -> dict[str, Any]:
    # Without a seed it reads the generator on the host, which a graph's capture forbids. Each call
    # has its own offset, since the time of rejection sampling depends on the draw.
    return {"seed": 1, "offset": call * _OFFSET_PER_CALL, "deterministic": False}


def _from_probs(probs: Tensor, filters: Filters, call: int) -> Tensor:
    sampling, random = _flashinfer().sampling, _randomness(call)
    if filters.top_k and filters.top_p:
        return sampling.top_k_top_p_sampling_from_probs(
            probs, filters.top_k, filters.top_p, filter_apply_order="top_k_first", **random
        )
    if filters.top_k:
        return sampling.top_k_sampling_from_probs(probs, filters.top_k, **random)
    if filters.top_p:
        return sampling.top_p_sampling_from_probs(probs, filters.top_p, **random)
    if filters.min_p:
        return sampling.min_p_sampling_from_probs(probs, filters.min_p, **random)
    return sampling.sampling_from_probs(probs, **random)


def _softmax_first(logits: Tensor, filters: Filters, call: int) -> Tensor:
    return _from_probs(_flashinfer().sampling.softmax(logits, filters.temperature), filters, call)


def _mask_first(logits: Tensor, filters: Filters, call: int) -> Tensor:
    masked = _flashinfer().sampling.top_k_mask_logits(logits, filters.top_k)
    return _softmax_first(masked, filters._replace(top_k=None), call)


def _select_first(logits: Tensor, filters: Filters, call: int) -> Tensor:
    best, words = _flashinfer().top_k(logits, filters.top_k)
    places = _softmax_first(best, filters._replace(top_k=None), call)
    return words.gather(1, places[:, None])[:, 0]


def _gumbel(logits: Tensor, filters: Filters, call: int) -> Tensor:
    scaled = logits.float() / filters.temperature
    return _flashinfer().sampling.sampling_from_logits(scaled, **_randomness(call))


def flashinfer_sample(
    logits: Tensor, filters: Filters, check: Callable[[Tensor], float]
) -> dict[str, Contender]:
    ways = {"softmax first": _softmax_first}
    if filters.top_k:
        ways |= {"mask first": _mask_first, "select first": _select_first}
    elif not (filters.top_p or filters.min_p):
        ways["gumbel"] = _gumbel
    return {
        f"FlashInfer/{name}": Contender(functools.partial(way, logits, filters), check)
        for name, way in ways.items()
    }
