"""Draws tokens."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._base import modes
from .._base.calls import call
from .._base.op import Op
from .._base.randomness import random_bits


def _ids(logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(size=logits.shape[:-1], dtype=torch.int64)


def _ids_and_counts(_: Tensor, __: Tensor, target: Tensor, *___: Any) -> tuple[Tensor, Tensor]:
    return _ids(target), target.new_empty(size=target.shape[:1], dtype=torch.int64)


_SAMPLE = Op("sample", _ids)
_VERIFY = Op("verify_draft", _ids_and_counts)


def _bits_for_each_row(name: str, rows: Tensor, generator: torch.Generator | None) -> Tensor:
    if not isinstance(rows, Tensor):
        raise TypeError(f"{name} has type {type(rows).__name__}, but must be a tensor")
    return random_bits(rows.shape[:-1], name, rows, generator)


def _number(name: str, setting: Any, default: float) -> float:
    if setting is None or isinstance(setting, Tensor):
        return default
    return modes.as_float(name, setting, "a tensor or a number")


def sample(
    logits: Tensor,
    *,
    temperature: Tensor | float = 1.0,
    top_k: Tensor | int | None = None,
    top_p: Tensor | float | None = None,
    min_p: Tensor | float | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Draws an int64 id from each row of `logits` `[B, V]`, after these filters in their order.

    Each setting is a number, or a tensor `[B]`. Temperature 0 gives the first largest logit.
    """
    most = 0 if top_k is None or isinstance(top_k, Tensor) else top_k
    modes.require_count("top_k", most, least=0)
    numbers = (
        _number("temperature", temperature, 1.0),
        most,
        _number("top_p", top_p, 1.0),
        _number("min_p", min_p, 0.0),
    )
    tensors = [t if isinstance(t, Tensor) else None for t in (temperature, top_k, top_p, min_p)]
    random = _bits_for_each_row("logits", logits, generator)
    ids: Tensor = call(_SAMPLE, (logits, random, *numbers, *tensors), unseen=True)
    return ids


def verify_draft(
    draft_ids: Tensor,
    draft_probs: Tensor,
    target_probs: Tensor,
    *,
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor]:
    """Accepts a prefix of `draft_ids` `[B, n]` and draws one more, as the target model would have.

    Returns those ids `[B, n + 1]`, with -1 after the last, and how many were accepted `[B]`.
    """
    random = _bits_for_each_row("target_probs", target_probs, generator)
    ids, accepted = call(_VERIFY, (draft_ids, draft_probs, target_probs, random), unseen=True)
    return ids, accepted
