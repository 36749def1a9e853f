"""FlashAttention 2's calls, against float64 attention on what they are documented to mean."""

import math

import pytest
import torch

from ..support.checks import assert_same_bits
from ..support.data import F32
from .formula import assert_as_good_as_the_formula, inputs_of, results_of

CACHED, TOKENS = [70, 3, 140], 4


def test_positional_arguments_and_the_lse(gk, data):
    inputs, slopes = inputs_of(data, 30, 50), data.put(torch.rand(4))

    def attend(q, k, v, **_):
        options = 0.0, 0.2, True, (9, 9), 5.0, slopes, False, True
        out, lse, _ = gk.flash_attn.flash_attn_func(q, k, v, *options)
        return out, lse.mT

    inputs |= dict(scale=0.2, causal=True, window=(9, 9), softcap=5.0, alibi_slopes=slopes)
    d_out = data.normal(inputs["q"].shape)
    assert_as_good_as_the_formula(results_of(attend, inputs, d_out), inputs, d_out)


def test_packed_sequences_with_and_without_pages(gk, data):
    inputs = inputs_of(data, [5, 20], [32, 25])
    q, k, v, *starts = (inputs[name] for name in ("q", "k", "v", "cu_seqlens_q", "cu_seqlens_k"))
    attend = gk.flash_attn.flash_attn_varlen_func
    out, lse, _ = attend(q, k, v, *starts, 20, 32, causal=True, return_attn_probs=True)
    assert_as_good_as_the_formula({"out": out, "lse": lse.T}, inputs | {"causal": True})
    pages = [torch.cat([each, each[:7] * math.nan]).view(4, 16, 2, 64).flip(0) for each in (k, v)]
    table = data.indices([[3, 2], [1, 0]])
    assert_same_bits(attend(q, *pages, *starts, 20, 32, causal=True, block_table=table), out)


def turned(x, positions, angles, interleaved):
    """Pairs as complex numbers."""
    pairs, x = angles.shape[1], x.cpu().double()
    first = torch.arange(pairs) * (2 if interleaved else 1)
    second = first + (1 if interleaved else pairs)
    points = torch.complex(x[..., first], x[..., second]) * (1j * angles[positions, None]).exp()
    x[..., first], x[..., second] = points.real, points.imag
    return x.bfloat16()


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("form", ["rows", "chosen rows", "left padding", "pages", "alibi"])
def test_a_step_with_a_cache(gk, data, causal, form):
    new = inputs_of(data, TOKENS, TOKENS, batch=3)
    caches = [data.normal((3, 2, 160, 64)).transpose(1, 2) for _ in "kv"]
    rows = [2, 0, 1] if form in ("chosen rows", "left padding") else [0, 1, 2]
    padding = [9, 0, 66] if form == "left padding" else [0, 0, 0]
    for cache in caches:
        for row, first, end in zip(rows, padding, CACHED, strict=True):
            cache[row, :first] = cache[row, end:] = math.nan
    before = [cache.cpu().clone() for cache in caches]
    options = {
        "rows": {},
        "chosen rows": {"cache_batch_idx": data.indices(rows)},
        "left padding": {
            "cache_batch_idx": data.indices(rows),
            "cache_leftpad": data.indices(padding),
        },
        "pages": {"block_table": data.indices([[0, 1], [2, 3], [4, 5]])},
        "alibi": {"alibi_slopes": data.put(torch.rand(4) / 4)},
    }[form]
    if form == "pages":
        caches = [cache.reshape(6, 80, 2, 64) for cache in caches]
    angles, interleaved = 6 * torch.rand(160, 16, dtype=torch.float64), form != "pages"
    out, lse = gk.flash_attn.flash_attn_with_kvcache(
        *(new["q"], *caches, new["k"], new["v"]),
        *(data.put(table.to(F32)) for table in (angles.cos(), angles.sin())),
        data.indices(CACHED),
        causal=causal,
        rotary_interleaved=interleaved,
        return_softmax_lse=True,
        **options,
    )

    after = [cache.cpu().reshape(3, 160, 2, 64) for cache in caches]
    queries, seen = [], [[], []]
    for i, (row, first, end) in enumerate(zip(rows, padding, CACHED, strict=True)):
        steps = torch.arange(TOKENS)
        queries.append(turned(new["q"][i], end + steps * causal, angles, interleaved))
        before[0][row, end + steps] = turned(new["k"][i], end + steps, angles, interleaved)
        before[1][row, end + steps] = new["v"][i].cpu()
        for each, cache in zip(seen, after, strict=True):
            each.append(cache[row, first : end + TOKENS])
    torch.testing.assert_close(after, before, rtol=2**-7, atol=1e-6, equal_nan=True)
    packed = inputs_of(data, [TOKENS] * 3, [len(keys) for keys in seen[0]]) | {"causal": causal}
    packed |= dict(zip("qkv", map(torch.cat, (queries, *seen)), strict=True))
    packed["alibi_slopes"] = options.get("alibi_slopes")
    assert lse.shape == (3, 4, TOKENS)
    assert_as_good_as_the_formula({"out": out.flatten(0, 1)}, packed)


@pytest.mark.parametrize("cache_seqlens, keys", [(None, 40), (25, 25)])
def test_one_length_for_all(gk, data, cache_seqlens, keys):
    q, k, v = inputs_of(data, 1, 40).values()
    out = gk.flash_attn.flash_attn_with_kvcache(q, k, v, cache_seqlens=cache_seqlens)
    assert_as_good_as_the_formula({"out": out}, {"q": q, "k": k[:, :keys], "v": v[:, :keys]})


def test_what_cannot_be_given_raises(gk, data):
    q, k, v = inputs_of(data, 4, 4).values()
    with pytest.raises(NotImplementedError, match="return_attn_probs"):
        gk.flash_attn.flash_attn_func(q, k, v, 0.1, return_attn_probs=True)
    with pytest.raises(ValueError, match="cache_seqlens"):
        gk.flash_attn.flash_attn_with_kvcache(q, k.clone(), v.clone(), k, v)
