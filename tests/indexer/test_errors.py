"""Bad arguments of the indexer have DeepGEMM's names."""

import pytest
import torch

from ..support.checks import assert_untouched
from ..support.data import F32
from .support import cache_of, keys, queries


def check_refusals(function, valid, faults):
    for error, word, change in faults:
        with pytest.raises(error, match=rf"^{word} "):
            function(**valid | change)


def test_contiguous(gk, data):
    (q, weights), (values, scale) = queries(data, 3, 8, 32), keys(data, 40, 32)
    ends = data.indices([5, 6, 7])
    valid = {"q": q, "kv": (values, scale), "weights": weights}
    valid |= {"cu_seq_len_k_start": 0 * ends, "cu_seq_len_k_end": ends}
    faults = [
        (TypeError, "q", {"q": q.bfloat16()}),
        (ValueError, "q", {"q": q[0]}),
        (NotImplementedError, "q", {"q": (q.view(torch.int8), weights.int())}),
        (ValueError, "kv", {"kv": (values[:, :16], scale)}),
        (TypeError, r"kv\.scale", {"kv": values}),
        (TypeError, r"kv\.scale", {"kv": (values, scale.half())}),
        (ValueError, r"kv\.scale", {"kv": (values, scale[:5])}),
        (ValueError, "weights", {"weights": weights.T}),
        (TypeError, "cu_seq_len_k_start", {"cu_seq_len_k_start": ends.float()}),
        (ValueError, "cu_seq_len_k_end", {"cu_seq_len_k_end": ends[:2]}),
        (ValueError, "max_seqlen_k", {"max_seqlen_k": -1}),
        (TypeError, "logits_dtype", {"logits_dtype": torch.int32}),
    ]
    check_refusals(gk.deep_gemm.fp8_fp4_mqa_logits, valid, faults)


def test_paged(gk, data):
    (q, weights), cache = queries(data, 4, 8, 32), data.put(cache_of(keys(data, 32, 32), 16))
    lengths, table = data.indices([[5, 6], [7, 8]]), data.indices([[0], [1]])
    valid = {"q": q.unflatten(0, (2, 2)), "kv_cache": cache, "weights": weights}
    valid |= {"context_lens": lengths, "block_table": table}
    valid |= {"schedule_meta": None, "max_context_len": 16}
    faults = [
        (ValueError, "q", {"q": q}),
        (TypeError, "kv_cache", {"kv_cache": cache.view(torch.int8)}),
        (ValueError, "kv_cache", {"kv_cache": cache[..., :32]}),
        (ValueError, "weights", {"weights": weights[:2]}),
        (ValueError, "context_lens", {"context_lens": lengths.flatten()}),
        (ValueError, "context_lens", {"context_lens": lengths[:, :1]}),
        (ValueError, "block_table", {"block_table": table[:1]}),
        (TypeError, "block_table", {"block_table": table.float()}),
        (TypeError, "max_context_len", {"max_context_len": 16.0}),
    ]
    check_refusals(gk.deep_gemm.fp8_paged_mqa_logits, valid, faults)


def test_what_only_a_caller_of_the_core_can_get_wrong(gk, data):
    (q, weights), cache = queries(data, 3, 8, 32), data.put(cache_of(keys(data, 32, 32), 16))
    lengths, table = data.indices([5, 6, 7]), data.indices([[0]] * 3)
    out = data.nans((3, 16), F32)
    for word, given in [
        ("cache has gaps", (out, q, data.put(cache, "padded"), weights, lengths, table)),
        ("page_table has 2", (out, q, cache, weights, lengths[:2], table[:2])),
        ("out ", (out[:2], q, cache, weights, lengths, table)),
        ("out ", (weights, q, cache, weights, lengths, table)),
    ]:
        with pytest.raises(RuntimeError, match="ValueError: " + word):
            gk._indexer.logits.PAGED_LOGITS.write(*given, 0, 0)
    assert_untouched(out)
