"""The steps before and after a layer that has 4 residual streams, and their gradients."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from .._base import modes
from .._base.calls import any_requires_grad, call
from .._base.op import Op
from .._base.transforms import refuse_hidden_derivatives

STREAMS = 4
MOST_ROUNDS = 1000
_SAVED = 25  # floats for each token


def _pre_results(streams: Tensor, *_: Any) -> tuple[Tensor, ...]:
    shape = streams.shape
    tokens = shape[:-2]
    return (
        streams.new_empty(size=(*tokens, STREAMS), dtype=torch.float32),
        streams.new_empty(size=(*tokens, STREAMS, STREAMS), dtype=torch.float32),
        streams.new_empty(size=(*tokens, *shape[-1:])),
    )


def _pre_results_and_saved(streams: Tensor, *_: Any) -> tuple[Tensor, ...]:
    saved = streams.new_empty(size=(*streams.shape[:-2], _SAVED), dtype=torch.float32)
    return (*_pre_results(streams), saved)


def _four_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple([tensor.new_empty(size=tensor.shape) for tensor in arguments[:4]])


_PRE = Op("mhc_pre", _pre_results)
_PRE_SAVING = Op("mhc_pre_saving", _pre_results_and_saved)
_POST = Op("mhc_post", lambda y, streams, *_: streams.new_empty(size=streams.shape))
_PRE_BACKWARD = Op("mhc_pre_backward", _four_gradients)
_POST_BACKWARD = Op("mhc_post_backward", _four_gradients)


def _on_one_axis(streams: Tensor, *tensors: Tensor) -> list[Tensor]:
    """Joins the axes of the tokens, as the backward ops take them."""
    axes = streams.dim() - 2
    tokens = math.prod(streams.shape[:axes])
    return [tensor.reshape(tokens, *tensor.shape[axes:]) for tensor in tensors]


# The backward ops are called in autograd's sight, so that a second derivative raises.
class _Pre(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, streams: Tensor, fn: Tensor, scale: Tensor, base: Tensor, settings: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        post, comb, x, saved = call(_PRE_SAVING, (streams, fn, scale, base, *settings), unseen=True)
        ctx.save_for_backward(streams, fn, scale, base, saved)
        ctx.settings = settings
        return post, comb, x

    @staticmethod
    def backward(ctx: Any, of_post: Tensor, of_comb: Tensor, of_x: Tensor) -> tuple[Any, ...]:
        streams, fn, scale, base, saved = ctx.saved_tensors
        rounds, eps, _ = ctx.settings
        flat, *others = _on_one_axis(streams, streams, saved, of_post, of_comb, of_x)
        of_streams, *rest = call(_PRE_BACKWARD, (flat, fn, scale, base, *others, rounds, eps))
        return (of_streams.view(streams.shape), *rest, None)


class _Post(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, streams: Tensor, post: Tensor, comb: Tensor) -> Any:
        ctx.save_for_backward(y, streams, post, comb)
        return call(_POST, (y, streams, post, comb), unseen=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        inputs = ctx.saved_tensors
        results = call(_POST_BACKWARD, tuple(_on_one_axis(inputs[1], *inputs, gradient)))
        return tuple([result.view(tensor.shape) for result, tensor in zip(results, inputs)])


def mhc_pre(
    streams: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    rounds: int = 20,
    eps: float = 1e-6,
    norm_eps: float = 1e-6,
) -> tuple[Tensor, Tensor, Tensor]:
    """Collapses `streams` `[..., 4, D]` into a layer's input, and makes the weights of `mhc_post`.

    `fn` is `[24, 4 * D]`, `scale` `[3]` and `base` `[24]`. Returns `post` `[..., 4]` and `comb`
    `[..., 4, 4]` in fp32, and the input `[..., D]` in the streams' type.
    """
    modes.require_count("rounds", rounds, most=MOST_ROUNDS)
    settings = rounds, modes.as_float("eps", eps), modes.as_float("norm_eps", norm_eps)
    tensors = streams, fn, scale, base
    if is_grad_enabled() and any_requires_grad(tensors):
        refuse_hidden_derivatives(tensors)
        post, comb, x = _Pre.apply(*tensors, settings)  # type: ignore[no-untyped-call]
    else:
        post, comb, x = call(_PRE, tensors + settings, unseen=True)
    return post, comb, x


def mhc_post(y: Tensor, streams: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    """The next streams, `post[..., None] * y[..., None, :] + comb.mT @ streams`, rounded once."""
    tensors = y, streams, post, comb
    if is_grad_enabled() and any_requires_grad(tensors):
        refuse_hidden_derivatives(tensors)
        mixed: Tensor = _Post.apply(*tensors)  # type: ignore[no-untyped-call]
    else:
        mixed = call(_POST, tensors, unseen=True)
    return mixed
