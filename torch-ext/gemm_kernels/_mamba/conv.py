"""The causal depthwise convolution."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._base import modes
from .._base.calls import call
from .._base.op import Op
from .running import (
    gradients_like,
    laid_out_like,
    require_tensor,
    run,
    unwanted,
    update,
    where_given,
)

ACTIVATIONS = {None: 0, "silu": modes.GATES["silu"], "swish": modes.GATES["silu"]}
FINAL_STATES = modes.switch(0)


def _results(x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    if rest[-1] & FINAL_STATES and x.dim() == 3 and weight.dim() == 2 and weight.shape[1] > 0:
        return laid_out_like(x), x.new_empty(size=(*x.shape[:2], weight.shape[1] - 1))
    return laid_out_like(x), unwanted(x)


_CONV = Op("causal_conv", _results)
_BACKWARD = Op(
    "causal_conv_backward",
    lambda x, weight, bias, seq_idx, initial, *_: gradients_like(x, weight, bias, initial),
)
_UPDATE = Op("causal_conv_update")


class _Conv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: tuple[int], *tensors: Any) -> Any:
        ctx.save_for_backward(*tensors)
        ctx.mode = options[0]
        return call(_CONV, tensors + options, unseen=True)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_final: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, seq_idx, initial = ctx.saved_tensors
        of_results = d_out, d_final if ctx.mode & FINAL_STATES else None
        gradients = call(_BACKWARD, (x, weight, bias, seq_idx, initial, ctx.mode, *of_results))
        d_x, d_weight, d_bias, d_initial = where_given(gradients, (x, weight, bias, initial))
        return None, d_x, d_weight, d_bias, None, d_initial


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Any:
    """Filters each channel of `x`, `[batch, dim, tokens]`, with its row of `weight`.

    States are `[batch, dim, width - 1]`: the tokens before the first, or the last ones.
    """
    mode = modes.choose("activation", activation, ACTIVATIONS)
    mode += FINAL_STATES if return_final_states else 0
    out, final = run(_CONV, _Conv, (x, weight, bias, seq_idx, initial_states), (mode,))
    if not return_final_states:
        return out
    if final_states_out is None:
        return out, final
    require_tensor("final_states_out", final_states_out)
    if final_states_out.shape != final.shape or final_states_out.device != x.device:
        raise ValueError(
            f"final_states_out has shape {list(final_states_out.shape)} on "
            f"{final_states_out.device}, but must be {list(final.shape)} on {x.device}"
        )
    return out, final_states_out.copy_(final)  # it may be `initial_states`


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """Filters new tokens, `[batch, dim]` or `[batch, dim, tokens]`, and shifts them into the state.

    With `cache_seqlens` the state is a ring. An index of -1 marks padding, and gives zeros.
    """
    mode = modes.choose("activation", activation, ACTIVATIONS)
    rest = weight, bias, cache_seqlens, conv_state_indices, mode
    return update("causal_conv1d_update", _UPDATE, conv_state, x, *rest)
