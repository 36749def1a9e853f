"""Writes new tokens to a paged cache, and attends over it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from .._base import modes
from .._base.calls import any_requires_grad, call, run_raw
from .._base.op import Op
from .._quantize.packed import require_tensor
from .arguments import keys_seen, scale_tensor


def _results(q: Tensor, _: Tensor, v_cache: Tensor, *__: Any) -> tuple[Tensor, Tensor]:
    heads = q.shape[:-1]
    out = q.new_empty(size=(*heads, *v_cache.shape[-1:]))
    return out, q.new_empty(size=heads, dtype=torch.float32)


_ATTEND = Op("paged_attention", _results)
_APPEND = Op("append_kv")
_ROPE_APPEND = Op("rope_append")


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    *,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Causal attention of `q` `[batch, tokens, heads, size]`, each sequence's newest tokens.

    The caches are `[pages, page size, KV heads, size]`. `page_table` `[batch, most pages]` lists
    each sequence's pages, and `lengths` counts its keys, with those just appended.
    """
    scales = scale_tensor("k_scale", k_scale, q), scale_tensor("v_scale", v_scale, q)
    numbers = (
        None if scale is None else modes.as_float("scale", scale),
        keys_seen(window)[0],  # none to the right is ever seen
        0.0 if softcap is None else modes.as_float("softcap", softcap),
    )
    tensors = (q, k_cache, v_cache, page_table, lengths, cu_seqlens_q, *scales, sinks)
    results: tuple[Tensor, Tensor] = call(_ATTEND, tensors + numbers)
    return results if return_lse else results[0]


def append_kv(
    k: Tensor,
    v: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor | None,
    page_table: Tensor,
    lengths: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
) -> None:
    """Writes each sequence's newest keys and values, over their scales, into its last slots.

    `lengths` counts them already. For latent attention, `v` and `v_cache` are None.
    """
    for_keys = scale_tensor("k_scale", k_scale, k)
    for_values = for_keys if v_scale is k_scale else scale_tensor("v_scale", v_scale, k)
    arguments = (k_cache, v_cache, k, v, page_table, lengths, cu_seqlens_q, for_keys, for_values)
    _write_to_caches("append_kv", _APPEND, arguments, (k_cache, v_cache))


def rope_append(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor | None,
    page_table: Tensor,
    lengths: Tensor,
    *,
    positions: Tensor | None = None,
    interleaved: bool = False,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    cu_seqlens_q: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
) -> Tensor:
    """`rms_norm` and `rope` of the heads of `q` and `k`, and `append_kv`, in one pass.

    Returns the new `q`. Heads without a weight get no norm. By default a token's position is that
    in the cache.
    """
    require_tensor("q", q)
    out = q.new_empty(size=q.shape)
    scales = scale_tensor("k_scale", k_scale, q), scale_tensor("v_scale", v_scale, q)
    tokens = (out, k_cache, v_cache, q, k, v, page_table, lengths, cu_seqlens_q, *scales)
    angles = (cos, sin, positions, bool(interleaved))
    numbers = modes.as_float("eps", eps), modes.as_float("weight_offset", weight_offset)
    arguments = (*tokens, *angles, q_weight, k_weight, *numbers)
    _write_to_caches("rope_append", _ROPE_APPEND, arguments, (k_cache, v_cache))
    return out


def _write_to_caches(
    name: str, op: Op, arguments: tuple[Any, ...], caches: tuple[Any, Any]
) -> None:
    if is_grad_enabled() and any_requires_grad(arguments):
        raise NotImplementedError(
            f"a cache passes no gradient, and an argument of {name} requires one; "
            "call it under torch.no_grad(), or detach that argument"
        )
    run_raw(op.write, *arguments)
    if not torch.compiler.is_compiling():  # a graph that saved the old values must know
        torch.autograd.graph.increment_version([cache for cache in caches if cache is not None])
