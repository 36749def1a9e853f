"""`moe`, against float64 with the same roundings."""

import random

import pytest
import torch
import torch.nn.functional as F

from ..support import reference
from ..support.checks import (
    MOE_TOLERANCE,
    assert_close,
    assert_same_bits,
    check_moe,
    expect,
    values_of,
)
from ..support.data import BF16, F16, F32, FLOATS, LAYOUTS, Data, ragged_size
from ..support.reference import E4M3, E5M2

both_types = pytest.mark.parametrize("dtype", [E4M3, BF16], ids=str)
few_and_many = pytest.mark.parametrize("tokens", [3, 300])

# Limits that values near 1 do reach, and the formulas of transformers' variants.
GATES = {
    "clamp before": (
        {"gate_limit": 0.5, "up_limit": 0.75},
        lambda gate, up: F.silu(gate.clamp(max=0.5)) * up.clamp(-0.75, 0.75),
    ),
    "clamp after": (
        {"name": "gelu", "activated_limit": 0.5, "up_limit": 0.75},
        lambda gate, up: F.gelu(gate).clamp(max=0.5) * up.clamp(-0.75, 0.75),
    ),
    "gpt-oss": (
        {"alpha": 1.702, "gate_limit": 1.0, "up_limit": 1.0, "up_offset": 1.0},
        lambda gate, up: (g := gate.clamp(max=1)) * (1.702 * g).sigmoid() * (up.clamp(-1, 1) + 1),
    ),
    "soft cap": (
        {"gate_cap": 0.5, "up_cap": 1.5},
        lambda gate, up: 0.5 * (gate / 0.5).tanh() * gate.sigmoid() * 1.5 * (up / 1.5).tanh(),
    ),
}

# Hidden, inner, experts, top
MODELS = {
    "DeepSeek-V3": (7168, 2048, 256, 8),
    "DeepSeek-V3, split": (7168, 256, 256, 8),
    "Qwen3-30B-A3B": (2048, 768, 128, 8),
    "Qwen3-30B-A3B, split in 4": (2048, 192, 128, 8),
    "Qwen3-30B-A3B, split in 8": (2048, 96, 128, 8),
    "Qwen3-Next": (2048, 512, 512, 10),
    "Qwen3-Next, split": (2048, 64, 512, 10),
    "GLM-4.5-Air": (4096, 1408, 128, 8),
    "GLM-4.5-Air, split": (4096, 704, 128, 8),
    "gpt-oss-120b": (2880, 2880, 128, 4),
}


def biases(data, experts, hidden, inner, dtype=BF16):
    return {
        "gate_up_bias": data.put(data.integers((experts, 2 * inner), dtype).cpu() / 4),
        "down_bias": data.normal((experts, hidden), dtype, 0.3),
    }


@pytest.mark.parametrize("dtype", [E4M3, E5M2, BF16, F16], ids=str)
def test_normal_values(gk, data, dtype):
    x = data.normal((150, 384), BF16 if dtype.itemsize == 1 else dtype)
    experts = data.weight((6, 512, 384), dtype=dtype), data.weight((6, 384, 256), dtype=dtype)
    check_moe(gk, x, *experts, *data.routing(150, 6, 3))


def test_fp32_experts_on_the_cpu(gk):
    check_moe(gk, *Data("cpu").layer(9, 256, 96, experts=4, top_k=2, dtype=F32))


@pytest.mark.parametrize("tokens", [1, 2, 8, 9, 16, 17, 33, 64, 129, 513, 1100])
@both_types
def test_token_counts(gk, data, tokens, dtype):
    check_moe(gk, *data.layer(tokens, 256, 128, experts=8, top_k=2, dtype=dtype))


@pytest.mark.parametrize("model", [pytest.param(name, marks=pytest.mark.huge) for name in MODELS])
def test_shapes_of_real_models(gk, data, model):
    hidden, inner, experts, top_k = MODELS[model]
    tokens = 400
    if data.device == "cpu":
        experts, top_k, tokens = 2, 2, 3
    gate_up = data.big_weight((experts, 2 * inner, hidden))
    down = data.big_weight((experts, hidden, inner))
    x, (ids, weights) = data.normal((tokens, hidden)), data.routing(tokens, experts, top_k)
    options, activation, gated = {}, "silu", reference.swiglu
    if model.startswith("gpt-oss"):
        options = {"interleaved": True, **biases(data, experts, hidden, inner)}
        activation, gated = gk.GatedActivation(**GATES["gpt-oss"][0]), GATES["gpt-oss"][1]
    # Enough rows for a steady error; they share two tokens' experts to keep the reference short.
    checked = min(tokens, 64)
    ids[:checked] = ids[torch.arange(checked) % 2]
    expected = reference.moe(
        x[:checked], gate_up, down, ids[:checked], weights[:checked], gated=gated, **options
    )

    def layer(rows):
        return gk.moe(
            x[rows], gate_up, down, ids[rows], weights[rows], activation=activation, **options
        )

    result = layer(slice(None))
    assert result.isfinite().all()
    assert_close(result[:checked], expected, MOE_TOLERANCE)
    in_fours = torch.cat([layer(slice(start, start + 4)) for start in range(0, checked, 4)])
    assert_close(in_fours, expected, MOE_TOLERANCE)


@few_and_many
@both_types
@pytest.mark.parametrize("name", ["relu", "relu2", "gelu", "gelu_tanh", "silu"])
def test_activations_by_name(gk, data, tokens, dtype, name):
    layer = data.layer(tokens, 256, 128, experts=4, top_k=2, dtype=dtype)
    function = reference.ACTIVATIONS[name]
    result = check_moe(gk, *layer, activation=name, gated=lambda gate, up: function(gate) * up)
    assert_same_bits(gk.moe(*layer, activation=gk.GatedActivation(name)), result)


@few_and_many
@both_types
@pytest.mark.parametrize("variant", GATES)
def test_clamps_caps_and_alpha(gk, data, tokens, dtype, variant):
    fields, gated = GATES[variant]
    layer = data.layer(tokens, 256, 128, experts=4, top_k=2, dtype=dtype)
    check_moe(gk, *layer, activation=gk.GatedActivation(**fields), gated=gated)


@few_and_many
@both_types
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("inner", [192, 256])
def test_biases_and_interleaved_rows(gk, data, tokens, dtype, interleaved, inner):
    layer = data.layer(tokens, 256, inner, experts=4, top_k=2, dtype=dtype)
    check_moe(gk, *layer, interleaved=interleaved, **biases(data, 4, 256, inner))


@few_and_many
@pytest.mark.parametrize("block", [(1, 128), (1, None), (None, None), (64, 64), (1, 32)], ids=str)
def test_other_scale_blocks(gk, data, tokens, block):
    check_moe(gk, *data.layer(tokens, 384, 320, experts=4, top_k=2, block=block))


@few_and_many
@pytest.mark.parametrize("block", [(128, 128), (None, None), (1, None)], ids=str)
@pytest.mark.parametrize("inner", [96, 192, 256])
def test_halves_that_were_quantised_apart(gk, data, tokens, block, inner):
    x, _, *rest = data.layer(tokens, 256, inner, experts=4, top_k=2, block=block)
    values, scale = data.exact((4, 2, inner, 256), block, unit=2.0**-7)
    check_moe(gk, x, (values.flatten(1, 2), scale), *rest)


@few_and_many
def test_experts_stored_transposed_as_in_gpt_oss(gk, data, tokens):
    x, gate_up, down, *routing = data.layer(tokens, 320, 192, experts=4, top_k=2, dtype=BF16)
    experts = data.put((gate_up, down), "transposed")
    check_moe(gk, x, *experts, *routing, interleaved=True)


@pytest.mark.memcheck
@few_and_many
@pytest.mark.parametrize("block", [(128, 128), (1, None), (1, 32)], ids=str)
@pytest.mark.parametrize("dtype", [E4M3, E5M2, torch.int8], ids=str)
def test_8_bit_experts_stored_transposed_are_read_anew_each_time(gk, data, dtype, block, tokens):
    x, gate_up, down, *routing = data.layer(tokens, 336, 208, 3, top_k=2, dtype=dtype, block=block)
    experts = data.put((gate_up, down), "transposed")
    result = check_moe(gk, x, *experts, *routing, interleaved=tokens == 3)
    experts[1][0].data.view(torch.uint8).zero_()
    assert result.any() and not gk.moe(x, *experts, *routing).any()


def test_compute_dtype_quantises_the_experts(gk, data):
    x, gate_up, down, *routing = data.layer(150, 256, 256, experts=4, top_k=2, dtype=BF16)
    quantised = [expect(reference.quantize, w, block=(128, 128)) for w in (gate_up, down)]
    result = gk.moe(x, gate_up, down, *routing, compute_dtype=E4M3)
    assert_close(result, expect(reference.moe, x, *quantised, *routing), MOE_TOLERANCE)


@pytest.mark.memcheck
@pytest.mark.parametrize("tokens", [5, 131])
@pytest.mark.parametrize("index_type", [torch.int32, torch.int64], ids=str)
def test_ids_out_of_range_add_nothing(gk, data, tokens, index_type):
    *layer, ids, weights = data.layer(tokens, 272, 96, experts=5, top_k=4)
    limits = torch.iinfo(index_type)
    strays = torch.tensor([5, -1, limits.min, limits.max, limits.max // 2 + 2], dtype=index_type)
    is_stray = torch.rand(ids.shape) < 0.5
    is_stray[1] = True
    ids = ids.cpu().to(index_type).where(~is_stray, strays[torch.randint(5, ids.shape)])
    weights = weights.cpu().masked_fill(is_stray, torch.nan)
    result = check_moe(gk, *layer, data.put(ids), data.put(weights), **biases(data, 5, 272, 96))
    assert not result.cpu()[1].any()


@pytest.mark.memcheck
@both_types
@pytest.mark.parametrize(
    ("tokens", "hidden", "inner"), [(1, 272, 192), (257, 144, 80), (7, 131, 33)]
)
def test_ragged_layers(gk, data, dtype, tokens, hidden, inner):
    check_moe(gk, *data.layer(tokens, hidden, inner, experts=3, top_k=2, dtype=dtype))


@few_and_many
def test_an_expert_named_twice_counts_twice(gk, data, tokens):
    *layer, ids, weights = data.layer(tokens, 256, 128, experts=4, top_k=1)
    once = check_moe(gk, *layer, ids, weights, batch_invariant=True)
    twice = check_moe(gk, *layer, ids.expand(-1, 2), weights.expand(-1, 2), batch_invariant=True)
    assert_same_bits(twice, 2 * once)


@few_and_many
def test_outputs_are_rounded_then_summed_in_slot_order(gk, data, tokens):
    """Powers of two as weights leave nothing to round but the sum."""
    *layer, ids, _ = data.layer(tokens, 256, 128, experts=6, top_k=4, x_type=F32)
    weights = data.put(2.0 ** torch.randint(-3, 3, ids.shape))
    for x in (layer[0], layer[0].bfloat16()):

        def moe(slots, x=x):
            return gk.moe(x, *layer[1:], ids[:, slots], weights[:, slots], batch_invariant=True)

        total = sum(moe(slice(slot, slot + 1)).float() for slot in range(4))
        assert_same_bits(moe(slice(None)), total.to(x.dtype))


@pytest.mark.parametrize("expert", [0, 7, -1])
def test_every_token_goes_to_one_expert(gk, data, expert):
    *layer, ids, weights = data.layer(300, 256, 128, experts=8, top_k=2)
    check_moe(gk, *layer, torch.full_like(ids, expert), weights)


def test_the_most_experts_that_route_offers(gk, data):
    check_moe(gk, *data.layer(9, 32, 16, experts=1024, top_k=32))


@pytest.mark.parametrize(
    ("tokens", "inner", "experts", "top_k"), [(0, 128, 4, 2), (3, 0, 4, 2), (3, 128, 4, 0)]
)
def test_empty_layers(gk, data, tokens, inner, experts, top_k):
    gate_up = data.exact((experts, 2 * inner, 128), (128, 128))
    down = data.exact((experts, 128, inner), (128, 128))
    x = data.normal((tokens, 128))
    result = gk.moe(x, gate_up, down, *data.routing(tokens, experts, top_k))
    assert result.shape == x.shape and not result.any()


def test_leading_axes(gk, data):
    x, gate_up, down, ids, weights = data.layer(6, 256, 128, experts=4, top_k=2)
    flat = check_moe(gk, x, gate_up, down, ids, weights)
    result = gk.moe(x.view(2, 3, -1), gate_up, down, ids.view(2, 3, -1), weights.view(2, 3, -1))
    assert_same_bits(result, flat.view(2, 3, -1))


@few_and_many
@both_types
def test_nan_stays_with_its_token_or_its_expert(gk, data, tokens, dtype):
    x, gate_up, down, ids, weights = data.layer(tokens, 272, 96, experts=4, top_k=2, dtype=dtype)
    ids[ids == 1] = 0
    clean = gk.moe(x, gate_up, down, ids, weights)
    x[2, 0] = torch.nan
    for unused in (values_of(gate_up)[1], values_of(down)[1]):
        unused.copy_(data.nans(unused.shape, dtype))
    result = gk.moe(x, gate_up, down, ids, weights)
    assert result[2].isnan().all()
    assert_same_bits((result[:2], result[3:]), (clean[:2], clean[3:]))


@pytest.mark.parametrize("seed", range(50))
def test_any_shape_layout_scale_and_type(gk, data, seed):
    rng = random.Random(seed)
    tokens, hidden, inner = ragged_size(rng, 140), 32 + ragged_size(rng, 300), ragged_size(rng, 280)
    experts, dtype = rng.randint(1, 9), rng.choice([E4M3] * 4 + [E5M2, BF16, F16])
    block = rng.choice([(128, 128)] * 3 + [(1, 128), (1, None), (None, None), (32, 64)])
    x, gate_up, down, ids, weights = data.layer(
        tokens, hidden, inner, experts, rng.randint(1, experts), dtype, block, rng.choice(FLOATS)
    )
    if dtype.itemsize == 1:
        scale_type = rng.choice([F32, BF16])
        gate_up, down = ((values, scale.to(scale_type)) for values, scale in (gate_up, down))
    ids, weights = ids.to(rng.choice([torch.int32, torch.int64])), weights.to(rng.choice(FLOATS))
    layer = [data.put(part, rng.choice(LAYOUTS)) for part in (x, gate_up, down, ids, weights)]
    options = biases(data, experts, hidden, inner, rng.choice(FLOATS))
    options = {
        k: data.put(v, rng.choice(LAYOUTS)) for k, v in options.items() if rng.random() < 0.4
    }
    check_moe(gk, *layer, interleaved=rng.random() < 0.4, **options)
