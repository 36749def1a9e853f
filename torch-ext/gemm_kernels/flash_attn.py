"""FlashAttention 2's functions, with its arguments and meanings, and their use by transformers."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._attention.arguments import keys_seen
from ._attention.full import attention
from ._attention.paged import append_kv, paged_attention
from ._attention.rope import rope
from ._models import hosts
from ._quantize.packed import require_tensor

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache", "register"]

_NAME = "gemm_kernels_flash"  # transformers looks for "flash" in it


def _attend(*tensors: Tensor, returns_probs: bool, **options: Any) -> Any:
    if not returns_probs:
        return attention(*tensors, **options)
    if options["dropout"]:
        raise NotImplementedError("return_attn_probs cannot give dropout's mask; leave one out")
    out, lse = attention(*tensors, **options, return_lse=True)
    return out, lse.mT, out.new_empty(0)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    s_aux: Tensor | None = None,
) -> Any:
    """Attention over `[batch, tokens, heads, size]`. It is always deterministic."""
    return _attend(
        *(q, k, v),
        returns_probs=return_attn_probs,
        dropout=dropout_p,
        scale=softmax_scale,
        causal=causal,
        window=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=s_aux,
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    s_aux: Tensor | None = None,
) -> Any:
    """Likewise over `[all tokens, heads, size]`. The longest lengths are not needed."""
    return _attend(
        *(q, k, v),
        returns_probs=return_attn_probs,
        dropout=dropout_p,
        scale=softmax_scale,
        causal=causal,
        window=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=s_aux,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k if block_table is None else None,
        page_table=block_table,
        lengths=None if block_table is None else cu_seqlens_k.diff(),
    )


def _without_left_padding(caches: list[Tensor], rows: Tensor, padding: Tensor) -> list[Tensor]:
    """The caches as pages of one token, and the table of those after each sequence's padding."""
    count, tokens = caches[0].shape[:2]
    steps = {divmod(cache.stride(0), max(cache.stride(1), 1)) for cache in caches}
    (step, rest), *others = steps
    if rest or others:
        raise ValueError(
            "cache_leftpad needs caches whose rows lie the same whole number of tokens apart"
        )
    pages = [
        cache.as_strided(
            ((count - 1) * step + tokens, 1, *cache.shape[2:]),
            (cache.stride(1), *cache.stride()[1:]),
        )
        for cache in caches
    ]
    places = padding[:, None] + torch.arange(tokens, device=padding.device)
    return [*pages, torch.where(places < tokens, rows.long() * step + places, -1)]


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    s_aux: Tensor | None = None,
) -> Any:
    """Appends `k` and `v` after each sequence's `cache_seqlens` tokens, and attends over all."""
    for name, tensor in (("q", q), ("k_cache", k_cache), ("v_cache", v_cache)):
        require_tensor(name, tensor)
        if tensor.dim() != 4:
            raise ValueError(f"{name} has shape {list(tensor.shape)}, but must have four axes")
    if (k is None) != (v is None) or (rotary_cos is None) != (rotary_sin is None):
        raise ValueError("k comes with v, and rotary_cos with rotary_sin; one of them is None")
    if (k is None and rotary_cos is not None) or (k is not None and cache_seqlens is None):
        raise ValueError("rotary_cos needs k, and k needs cache_seqlens; one of them is None")
    if block_table is not None and (cache_batch_idx is not None or cache_leftpad is not None):
        raise ValueError("block_table goes with neither cache_batch_idx nor cache_leftpad")

    batch, tokens = q.shape[:2]
    table = block_table
    if table is None:
        rows = torch.arange(batch, device=q.device) if cache_batch_idx is None else cache_batch_idx
        table = rows[:, None]
    if isinstance(cache_seqlens, Tensor):
        lengths = cache_seqlens
    else:
        each = table.shape[-1] * k_cache.shape[1] if cache_seqlens is None else cache_seqlens
        lengths = torch.full([batch], each, dtype=torch.int32, device=q.device)
    left, right = keys_seen(window_size)
    if k is not None and v is not None:
        if rotary_cos is not None and rotary_sin is not None:

            def turned(x: Tensor, advances: bool) -> Tensor:
                at = lengths[:, None] + torch.arange(x.shape[1], device=x.device) * advances
                return rope(x, rotary_cos, rotary_sin, positions=at, interleaved=rotary_interleaved)

            q, k = turned(q, bool(causal or left or right)), turned(k, True)
        lengths = lengths + k.shape[1]
        append_kv(k, v, k_cache, v_cache, table, lengths)
    if cache_leftpad is not None:
        k_cache, v_cache, table = _without_left_padding([k_cache, v_cache], table, cache_leftpad)
        lengths = lengths - cache_leftpad

    options: dict[str, Any] = dict(page_table=table, lengths=lengths, window=window_size)
    options.update(scale=softmax_scale, softcap=softcap, sinks=s_aux, return_lse=True)
    if alibi_slopes is None and (causal or tokens == 1):
        out, lse = paged_attention(q, k_cache, v_cache, **options)
    else:
        out, lse = attention(
            q, k_cache, v_cache, causal=causal, alibi_slopes=alibi_slopes, **options
        )
    return (out, lse.mT) if return_softmax_lse else out


def _our_functions(original: Callable[..., Any], name: Any, *arguments: Any, **options: Any) -> Any:
    if name != _NAME:
        return original(name, *arguments, **options)
    helpers = importlib.import_module(original.__module__)
    ours = flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
    return (*ours, helpers._pad_input, helpers._unpad_input)


def _only_where_supported(
    original: Callable[..., Any], model: Any, *arguments: Any, **options: Any
) -> Any:
    name = original(model, *arguments, **options)
    if name == _NAME and not model._supports_flash_attn:
        raise ValueError(f"{type(model).__name__} does not support FlashAttention, nor so {_NAME}")
    return name


def register() -> str:
    """Offers these functions to transformers. Returns the value for its `attn_implementation`."""
    transformers = importlib.import_module("transformers")
    hosts.wrap("transformers.modeling_flash_attention_utils", "_lazy_imports", _our_functions)
    hosts.wrap(
        "transformers.modeling_utils",
        "PreTrainedModel.get_correct_attn_implementation",
        _only_where_supported,
    )
    for interface in (transformers.AttentionInterface, transformers.AttentionMaskInterface):
        interface.register(_NAME, interface()["flash_attention_2"])
    return _NAME
