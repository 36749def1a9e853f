"""Mamba's selective scan, Mamba-2's chunked scan, and one token of either."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from .._base import modes
from .._base.calls import call, without_backward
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

CHUNKED = 1 << modes.FUNCTION_SHIFT
SOFTPLUS, FINAL_STATES = modes.switch(0), modes.switch(1)
NO_LIMIT = (-math.inf, math.inf)


def _results(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    mode, cu_seqlens = rest[-2:]
    one = (*x.shape[2:], *B.shape[-1:]) if mode & CHUNKED else (*x.shape[1:2], *A.shape[-1:])
    final, ends = unwanted(x), unwanted(x)
    if mode & FINAL_STATES:
        final = x.new_empty(size=(*x.shape[:1], *one), dtype=torch.float32)
    if cu_seqlens is not None and cu_seqlens.numel() > 0:
        ends = x.new_empty(size=(cu_seqlens.numel() - 1, *one), dtype=torch.float32)
    return laid_out_like(x), final, ends


_SCAN = Op("state_scan", _results)
_BACKWARD = Op("state_scan_backward", lambda *arguments: gradients_like(*arguments[:9]))
_UPDATE = Op("state_update")


def _with_close_columns(tensor: Any) -> Any:
    """The chunked kernels read any layout, but only this one in wide pieces."""
    has_heads = isinstance(tensor, Tensor) and tensor.dim() == 4 and not tensor.is_sparse
    return tensor.contiguous() if has_heads and tensor.stride(3) != 1 else tensor


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: tuple[Any, ...], *tensors: Any) -> Any:
        ctx.save_for_backward(*tensors)
        ctx.options = options[:3]
        out, final, ends = call(_SCAN, tensors + options, unseen=True)
        ctx.mark_non_differentiable(ends)
        return out, final, ends

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_final: Tensor, _: Any) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        of_results = _with_close_columns(d_out), d_final if ctx.options[2] & FINAL_STATES else None
        gradients = call(_BACKWARD, (*tensors, *ctx.options, *of_results))
        return None, *where_given(gradients, tensors), None


def _limits(dt_limit: Any) -> tuple[float, float]:
    if not isinstance(dt_limit, (tuple, list)) or len(dt_limit) != 2:
        raise TypeError(f"dt_limit is {dt_limit!r}, but must be (least, most)")
    return modes.as_float("dt_limit", dt_limit[0]), modes.as_float("dt_limit", dt_limit[1])


def selective_scan_fn(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    *,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
) -> Any:
    """Mamba's scan of `u`, `[batch, dim, tokens]`. States are `[batch, dim, dstate]`."""
    require_tensor("u", u)
    require_tensor("delta", delta)
    mode = (SOFTPLUS if delta_softplus else 0) + (FINAL_STATES if return_last_state else 0)
    tensors = u, delta, A, B, C, D, z, delta_bias, initial_states, seq_idx
    out, final, _ = run(_SCAN, _Scan, tensors, (*NO_LIMIT, mode, None))
    return (out, final) if return_last_state else out


def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Any:
    """Mamba-2's scan of `x`, `[batch, tokens, heads, size]`.

    States are `[batch, heads, size, dstate]`. `chunk_size` has no say in the result.
    """
    modes.require_count("chunk_size", chunk_size)
    if state_dtype is not None:
        modes.choose("state_dtype", state_dtype, modes.PLAIN_TYPES, TypeError)
    if return_varlen_states and cu_seqlens is None:
        raise ValueError("return_varlen_states is set, but cu_seqlens is None; give it too")
    mode = CHUNKED + (SOFTPLUS if dt_softplus else 0) + (FINAL_STATES if return_final_states else 0)
    x, B, C = _with_close_columns(x), _with_close_columns(B), _with_close_columns(C)
    tensors = x, dt, A, B, C, D, z, dt_bias, initial_states, seq_idx
    options = (*_limits(dt_limit), mode, cu_seqlens if return_varlen_states else None)
    out, final, ends = run(_SCAN, _Scan, tensors, options)
    states = [final] if return_final_states else []
    if return_varlen_states:
        states.append(without_backward(ends, tensors) if is_grad_enabled() else ends)
    return (out, *[state.to(state_dtype or torch.float32) for state in states]) if states else out


def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
    *,
    dt_limit: tuple[float, float] = NO_LIMIT,
) -> Tensor:
    """One token of either scan, which changes `state` in place.

    An index of -1 marks padding: it changes no state, and gives zeros.
    """
    options = (*_limits(dt_limit), SOFTPLUS if dt_softplus else 0)
    rest = dt, A, B, C, D, z, dt_bias, state_batch_indices, *options
    return update("selective_state_update", _UPDATE, state, x, *rest)
