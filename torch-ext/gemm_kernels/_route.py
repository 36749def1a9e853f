"""The gate of a mixture of experts."""

from __future__ import annotations

from torch import Tensor

from . import _modes
from ._calls import call
from ._ops import ops

_route = ops.route.default
_NORMALIZE = _modes.VARIANT


def route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str | None = "softmax",
    bias: Tensor | None = None,
    num_groups: int = 1,
    top_groups: int = 1,
    normalize: bool = True,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Picks `top_k` experts for each row of `logits` `[..., E]`: int32 ids and fp32 weights.

    Experts are ranked by `scoring(logits) + bias`, within the best `top_groups` of `num_groups`
    groups. The weights are the scores without the bias, divided by their sum if `normalize`, times
    `scale`.
    """
    _modes.require_count("top_k", top_k, most=32)  # the results are made before the core checks
    _modes.require_count("num_groups", num_groups)
    _modes.require_count("top_groups", top_groups)
    mode = _modes.choose("scoring", scoring, _modes.SCORINGS) + (_NORMALIZE if normalize else 0)
    ids, weights = call(
        _route, logits, top_k, mode, bias, num_groups, top_groups, _modes.as_float("scale", scale)
    )
    return ids, weights
