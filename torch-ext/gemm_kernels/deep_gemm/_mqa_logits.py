"""The logits of DeepSeek's indexer."""

from __future__ import annotations

import torch
from torch import Tensor

from .._base import modes
from .._base.calls import call
from .._base.errors import UnsupportedError
from .._base.op import Op
from .._indexer.logits import FILL_UNUSED, FROM_START, LOGITS, PAGED_LOGITS
from .._quantize.operand import Operand, split
from ._arguments import in_its_terms, tensor

# Engines' top-k kernels count on DeepGEMM's padding of each row.
_ROW_BYTES = 1024
_NAMES = {
    "keys": "kv",
    "key_scale": "kv.scale",
    "starts": "cu_seq_len_k_start",
    "ends": "cu_seq_len_k_end",
    "cache": "kv_cache",
    "lengths": "context_lens",
    "page_table": "block_table",
}


def _queries(q: Operand, rank: int) -> Tensor:
    data, scale = split("q", q)
    if scale is not None:
        raise UnsupportedError("q has a scale, so it is FP4, but only FP8 is offered: (q, None)")
    return tensor("q", data, rank)


def _logits(
    op: Op, inputs: tuple[object, ...], mode: int, columns: int, dtype: torch.dtype
) -> Tensor:
    mode += modes.choose("logits_dtype", dtype, modes.PLAIN_TYPES, TypeError)
    step = _ROW_BYTES // dtype.itemsize
    try:
        padded: Tensor = call(op, (*inputs, mode, (columns + step - 1) // step * step))
    except (TypeError, ValueError) as error:
        raise in_its_terms(error, _NAMES) from None
    return padded[:, :columns]


def fp8_fp4_mqa_logits(
    q: Operand,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
    logits_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """`scale[j] * sum(weights[i, h] * relu(q[i, h] @ keys[j]))` over `h`, as `[T, N]`.

    `q` is `[T, H, D]`, and `kv` is `(keys, scale)`. Outside a query's range of keys the result is
    minus infinity with `clean_logits`, and otherwise undefined. With `max_seqlen_k` it has that
    many columns, and each row begins at its own first key.
    """
    modes.require_count("max_seqlen_k", max_seqlen_k, least=0)
    keys, scale = split("kv", kv)
    inputs = _queries(q, 3), keys, scale, weights, cu_seq_len_k_start, cu_seq_len_k_end
    mode = (FILL_UNUSED if clean_logits else 0) + (FROM_START if max_seqlen_k else 0)
    count = tensor("kv", keys, 2).shape[0]
    tensor("kv.scale", scale)
    return _logits(LOGITS, inputs, mode, max_seqlen_k or count, logits_dtype)


def fp8_mqa_logits(
    q: Tensor,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> Tensor:
    """`fp8_fp4_mqa_logits` in fp32."""
    return fp8_fp4_mqa_logits(
        q, kv, weights, cu_seq_len_k_start, cu_seq_len_k_end, clean_logits, max_seqlen_k
    )


def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """Zeros in the shape of DeepGEMM's schedule. Our kernel divides the work itself."""
    modes.require_count("block_kv", block_kv)
    modes.require_count("num_sms", num_sms, least=0)
    return tensor("context_lens", context_lens).new_zeros((num_sms + 1, 2), dtype=torch.int32)


def fp8_fp4_paged_mqa_logits(
    q: Operand,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    clean_logits: bool = False,
    logits_dtype: torch.dtype = torch.float32,
    indices: Tensor | None = None,
) -> Tensor:
    """Like `fp8_fp4_mqa_logits` for `q` `[B, n, H, D]`, as `[B * n, max_context_len]`.

    Each page of `kv_cache` `[P, S, 1, D + 4]` holds `S` keys and then their scales. `context_lens`
    is `[B, n]`, or `[B]` for each sequence's last query. `schedule_meta` and `indices` only guide
    DeepGEMM's scheduler, and are not read.
    """
    modes.require_count("max_context_len", max_context_len, least=0)
    queries = _queries(q, 4)
    if tensor("block_table", block_table, 2).shape[0] != queries.shape[0]:
        raise ValueError(
            f"block_table has {block_table.shape[0]} sequences, but q has {queries.shape[0]}"
        )
    _, slots, _, size = tensor("kv_cache", kv_cache, 4).shape
    if kv_cache.stride(3) != 1 or (slots > 1 and kv_cache.stride(1) != size):
        kv_cache = kv_cache.contiguous()
    inputs = queries.flatten(0, 1), kv_cache, weights, context_lens, block_table
    mode = FILL_UNUSED if clean_logits else 0
    return _logits(PAGED_LOGITS, inputs, mode, max_context_len, logits_dtype)


def fp8_paged_mqa_logits(
    q: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    clean_logits: bool = False,
    indices: Tensor | None = None,
) -> Tensor:
    """`fp8_fp4_paged_mqa_logits` in fp32."""
    return fp8_fp4_paged_mqa_logits(
        q, kv_cache, weights, context_lens, block_table, None, max_context_len, clean_logits
    )
