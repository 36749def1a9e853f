"""The gate of a mixture of experts."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, is_grad_enabled

from .._base import modes
from .._base.calls import any_requires_grad, call
from .._base.op import Op
from .._base.transforms import refuse_hidden_derivatives

_NORMALIZE = modes.switch(0)
_GROUP_SCORES = {"top_two": 0, "max": modes.switch(1)}
_SCORINGS = modes.functions({"softmax": 0, "sigmoid": 1, "sqrt_softplus": 2, None: 3})


def _results(logits: Tensor, top_k: int, *_: Any) -> tuple[Tensor, Tensor]:
    shape = [*logits.shape]
    shape[-1:] = [top_k]
    return logits.new_empty(size=shape, dtype=torch.int32), logits.new_empty(
        size=shape, dtype=torch.float32
    )


_ROUTE = Op("route", _results)


def _logit_gradients(
    gradient: Tensor, logits: Tensor, ids: Tensor, scoring: str | None, normalize: bool
) -> Tensor:
    """Everything is fp32. `gradient` is that of the weights before their scale."""
    every_score = logits.softmax(-1) if scoring == "softmax" else logits
    scores = chosen = every_score.gather(-1, ids)
    if scoring == "sigmoid":
        scores = chosen.sigmoid()
    elif scoring == "sqrt_softplus":
        scores = F.softplus(chosen).sqrt()
    if normalize:
        total = scores.sum(-1, keepdim=True) + 1e-20
        gradient = (gradient - (gradient * scores).sum(-1, keepdim=True) / total) / total

    if scoring == "softmax":
        gradient = gradient * scores
        of_all = -every_score * gradient.sum(-1, keepdim=True)
        return of_all.scatter_add(-1, ids, gradient)
    if scoring == "sigmoid":
        gradient = gradient * scores * (1 - scores)
    elif scoring == "sqrt_softplus":
        gradient = torch.where(scores == 0, 0, gradient * chosen.sigmoid() / (2 * scores))
    return torch.zeros_like(logits).scatter(-1, ids, gradient)


class _Route(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, arguments: tuple[Any, ...], scoring: str | None, normalize: bool
    ) -> tuple[Tensor, Tensor]:
        ids, weights = call(_ROUTE, (logits, *arguments), unseen=True)
        ctx.mark_non_differentiable(ids)
        ctx.save_for_backward(logits, ids)
        ctx.scoring, ctx.normalize, ctx.scale = scoring, normalize, arguments[-1]
        return ids, weights

    @staticmethod
    def backward(ctx: Any, _: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        logits, ids = ctx.saved_tensors
        result = _logit_gradients(
            gradient * ctx.scale, logits.float(), ids.long(), ctx.scoring, ctx.normalize
        )
        return result.to(logits.dtype), None, None, None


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
    group_score: str = "top_two",
) -> tuple[Tensor, Tensor]:
    """Picks `top_k` experts for each row of `logits` `[..., E]`: int32 ids and fp32 weights.

    Experts are ranked by `scoring(logits) + bias`, within the best `top_groups` of `num_groups`
    groups. A group counts by the sum of its two best or, with `group_score="max"`, by its best. The
    weights are the scores without the bias, divided by their sum if `normalize`, times `scale`.
    They pass a gradient to `logits`, and none to `bias`, which only takes part in ranking.
    """
    modes.require_count("top_k", top_k, most=32)  # the results are made before the core checks
    modes.require_count("num_groups", num_groups)
    modes.require_count("top_groups", top_groups)
    mode = modes.choose("scoring", scoring, _SCORINGS) + (_NORMALIZE if normalize else 0)
    mode += modes.choose("group_score", group_score, _GROUP_SCORES)
    arguments = (top_k, mode, bias, num_groups, top_groups, modes.as_float("scale", scale))
    if is_grad_enabled() and any_requires_grad((logits,)):
        refuse_hidden_derivatives((logits,))
        ids, weights = _Route.apply(logits, arguments, scoring, normalize)
    else:
        ids, weights = call(_ROUTE, (logits, *arguments), unseen=True)
    return ids, weights
