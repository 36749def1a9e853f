"""`append_kv` writes each new token's slot, and nothing else."""

import math

import pytest
import torch

from ..support import reference
from ..support.checks import assert_close, assert_gaps_untouched, assert_same_bits
from ..support.data import BF16, F16, F32, LAYOUTS
from ..support.reference import E4M3
from .support import paged_inputs, positions, slots


def appending(data, lengths, tokens, **options):
    inputs = paged_inputs(data, lengths, tokens, unused=0.5, sizes=(40, 24), **options)
    rows = inputs.pop("q").shape[:-2]
    return inputs | {"k": data.normal((*rows, 2, 40)), "v": data.normal((*rows, 2, 24))}


def after_appending(inputs, name):
    cache, table = inputs[f"{name}_cache"].cpu().clone(), inputs["page_table"].cpu()
    scale = torch.as_tensor(inputs.get(f"{name}_scale", 1.0)).cpu().float().reshape(-1, 1)
    new = reference.saturate(inputs[name].cpu().float() / scale, cache.dtype).flatten(0, -3)
    standings = positions(inputs[name].shape, inputs["lengths"], inputs.get("cu_seqlens_q"))
    for row, sequence, position in standings:
        if 0 <= position < table.shape[1] * cache.shape[1]:
            for slot in slots(cache, table[sequence], [position]):
                cache[slot] = new[row]
    return cache


def check(gk, inputs):
    expected = [after_appending(inputs, name) for name in "kv"]
    assert gk.append_kv(**inputs) is None
    assert_same_bits((inputs["k_cache"], inputs["v_cache"]), expected)


@pytest.mark.memcheck
@pytest.mark.parametrize("page_size", [1, 3, 16])
@pytest.mark.parametrize("tokens", [0, 1, 5, [3, 0, 1, 50]], ids=str)
def test_pages_and_new_tokens(gk, data, page_size, tokens):
    check(gk, appending(data, [17, 0, 2, 64], tokens, page_size=page_size))


@pytest.mark.parametrize("cache", [E4M3, torch.float8_e5m2, BF16, F16, F32], ids=str)
def test_scales_and_saturation(gk, data, cache):
    scales = {"k_scale": 0.003, "v_scale": data.put(torch.tensor([0.3, 1.7]))}
    check(gk, appending(data, [17, 40], 4, cache=cache) | scales)


def test_an_infinity_does_not_become_finite(gk, data):
    inputs = appending(data, [1], 1, cache=E4M3)
    inputs["k"][0, 0, 0, :2] = data.put(torch.tensor([math.inf, math.nan]))
    gk.append_kv(**inputs)
    assert inputs["k_cache"].cpu().float().isnan().sum() == 2


@pytest.mark.memcheck
@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_any_strides(gk, data, layout):
    inputs = {name: data.put(t.cpu(), layout) for name, t in appending(data, [17, 40], 4).items()}
    check(gk, inputs)
    assert_gaps_untouched(inputs["k_cache"])


@pytest.mark.parametrize("axis", range(4))
def test_both_caches_in_one_tensor(gk, data, axis):
    inputs = appending(data, [17, 40], 4)
    k_cache, v_cache = torch.stack([inputs["k_cache"]] * 2, axis).unbind(axis)
    check(gk, inputs | {"v": -inputs["k"], "k_cache": k_cache, "v_cache": v_cache})


@pytest.mark.memcheck
def test_a_token_without_a_slot_is_not_written(gk, data):
    inputs = appending(data, [32] * 5, 4)
    inputs["page_table"][:2, 1] = data.indices([-1, inputs["page_table"].numel()])
    check(gk, inputs | {"lengths": data.indices([18, 18, 50, 2**63 - 1, -(2**63)], torch.int64)})


@pytest.mark.parametrize("as_views", [False, True])
def test_latent_values_are_the_keys_first_columns(gk, data, as_views):
    inputs = appending(data, [17, 40], 4, cache=E4M3) | {"k_scale": 0.5, "v_scale": 0.5}
    expected = after_appending(inputs, "k")
    views = {name: inputs[f"k{name[1:]}"][..., :24] for name in ("v", "v_cache")}
    gk.append_kv(**inputs | (views if as_views else dict.fromkeys(views)))
    assert_same_bits(inputs["k_cache"], expected)


@pytest.mark.compile
@pytest.mark.parametrize("backend", [None, "aot_eager", "inductor"])
def test_decoding_a_token_at_a_time_is_causal_attention(gk, data, backend):
    q, k, v = (data.normal((2, 9, 2, 32), F32) for _ in range(3))
    caches, table = data.nans((2, 6, 4, 2, 32), F32), data.indices([[5, 0, 3], [1, 4, 2]])

    def step(q, k, v, lengths):
        gk.append_kv(k, v, *caches, table, lengths, k_scale=0.5)
        return gk.paged_attention(q, *caches, table, lengths, k_scale=0.5, window=(None, 0))

    step = torch.compile(step, fullgraph=True, backend=backend) if backend else step
    steps = zip(*(x.split(1, 1) for x in (q, k, v)), strict=True)
    results = [step(*new, data.indices([count] * 2)) for count, new in enumerate(steps, 1)]
    heads_first = (x.cpu().double().transpose(1, 2) for x in (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True)
    assert_close(torch.cat(results, 1), expected.transpose(1, 2))


def test_autograd_learns_that_a_cache_changed(gk, data):
    inputs = appending(data, [5], 1)
    total = (inputs["v_cache"] * data.normal([1]).requires_grad_()).sum()
    gk.append_kv(**inputs)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()
