"""`route`, against the reference and against transformers' routers."""

import random

import pytest
import torch

from ..support import reference
from ..support.checks import assert_same_bits, expect
from ..support.data import F32, FLOATS, LAYOUTS

MODELS = {
    "DeepSeek-V3": (256, 8, {"scoring": "sigmoid", "num_groups": 8, "top_groups": 4, "scale": 2.5}),
    "DeepSeek-V2": (
        160,
        6,
        {"num_groups": 8, "top_groups": 3, "group_score": "max", "normalize": False, "scale": 16.0},
    ),
    "Qwen3-30B-A3B": (128, 8, {}),
    "Qwen3-Next": (512, 10, {}),
    "GLM-4.5-Air": (128, 8, {"scoring": "sigmoid"}),
    "gpt-oss-120b": (128, 4, {}),
    "the largest": (1024, 32, {"scoring": "sigmoid", "num_groups": 64, "top_groups": 3}),
}


def check_route(gk, logits, top_k, **options):
    ids, weights = gk.route(logits, top_k, **options)
    assert (ids.dtype, weights.dtype) == (torch.int32, F32)
    expected_ids, expected_weights = expect(reference.route, logits, top_k, **options)
    assert_same_bits(ids, expected_ids.int())
    torch.testing.assert_close(
        weights.cpu().double(), expected_weights.cpu(), rtol=1e-5, atol=1e-9, equal_nan=True
    )
    return ids.cpu(), weights.cpu()


def clear_cut(logits, top_k, **options):
    """The rows whose choice does not hang on fp32's last bits."""
    logits = logits.cpu()
    options = {k: v.cpu() if isinstance(v, torch.Tensor) else v for k, v in options.items()}
    ids, _ = reference.route(logits, top_k, **options)
    keep = torch.ones(len(logits), dtype=torch.bool)
    for _ in range(12):
        # Equal logits move together, so exact ties stay in.
        values, places = logits.double().unique(return_inverse=True)
        nudged = (values + 1e-4 * torch.randn_like(values))[places]
        keep &= (reference.route(nudged, top_k, **options)[0] == ids).all(-1)
    assert keep.float().mean() > 0.3
    return logits[keep]


@pytest.mark.parametrize("model", MODELS)
def test_gates_of_real_models(gk, data, model):
    experts, top_k, options = MODELS[model]
    if options.get("scoring") == "sigmoid":
        options = options | {"bias": data.normal([experts], F32, 0.1)}
    logits = data.put(clear_cut(data.normal((150, experts), F32), top_k, **options))
    check_route(gk, logits, top_k, **options)
    check_route(gk, logits[:1], top_k, **options)


@pytest.mark.memcheck
@pytest.mark.parametrize("group_score", ["top_two", "max"])
@pytest.mark.parametrize("seed", range(50))
def test_any_size_scoring_and_layout(gk, data, seed, group_score):
    rng = random.Random(seed)
    groups = rng.choice([1, 1, 2, 3, 8, 40])
    group_size = rng.choice([1, 2, 5, 25, rng.randint(1, 1024 // groups)])
    experts, top_groups = groups * group_size, rng.randint(1, groups)
    top_k = rng.randint(1, min(32, top_groups * group_size))
    options = {
        "scoring": rng.choice(list(reference.SCORINGS)),
        "num_groups": groups,
        "top_groups": top_groups,
        "group_score": group_score,
        "scale": rng.choice([1.0, 2.5]),
    }
    options["normalize"] = options["scoring"] is not None and rng.random() < 0.6
    if rng.random() < 0.5:
        spread = 1 / experts if options["scoring"] == "softmax" else 0.1
        options["bias"] = data.put(
            data.normal([experts], rng.choice(FLOATS), spread), rng.choice(LAYOUTS)
        )
    logits = clear_cut(data.normal((37, experts), rng.choice(FLOATS)), top_k, **options)
    check_route(gk, data.put(logits, rng.choice(LAYOUTS)), top_k, **options)


@pytest.mark.parametrize("shape", [(0, 16), (16,), (2, 3, 16), (8200, 16)], ids=str)
def test_leading_axes(gk, data, shape):
    check_route(gk, data.integers(shape), 3)


@pytest.mark.memcheck
@pytest.mark.parametrize(("experts", "groups"), [(7, 1), (45, 3), (1023, 33)])
def test_the_lower_index_wins_a_tie(gk, data, experts, groups):
    options = {"scoring": None, "normalize": False, "num_groups": groups}
    check_route(gk, data.integers((13, experts)), 5, top_groups=min(2, groups), **options)
    ids, _ = check_route(gk, data.put(torch.zeros(1, experts)), 5, **options)
    assert ids.tolist() == [[0, 1, 2, 3, 4]]


def test_the_two_zeros_tie(gk, data):
    logits = data.put(torch.tensor([[-0.0, 0.0, -0.0, -1.0]]))
    assert gk.route(logits, 3, scoring=None)[0].tolist() == [[0, 1, 2]]


def test_nan_ranks_last(gk, data):
    logits = data.put(torch.tensor([[torch.nan, -torch.inf, 2.0, -torch.nan, torch.inf, -3.0]]))
    ids, _ = check_route(gk, logits, 6, scoring=None, normalize=False)
    assert ids.tolist() == [[4, 2, 5, 1, 0, 3]]


@pytest.mark.parametrize("scoring", reference.SCORINGS)
@pytest.mark.parametrize("groups", [1, 8])
def test_a_row_of_nan_gets_distinct_valid_ids(gk, data, scoring, groups):
    options = {"scoring": scoring, "num_groups": groups}
    logits = data.normal((5, 128), F32)
    clean = gk.route(logits, 8, **options)
    logits[2] = torch.nan
    result = gk.route(logits, 8, **options)
    assert result[0][2].tolist() == list(range(8))
    others = [0, 1, 3, 4]
    assert_same_bits([part[others] for part in result], [part[others] for part in clean])


@pytest.mark.parametrize("bias", [-2.0, -torch.inf])
def test_a_negative_choice_stays_in_the_winning_group(gk, data, bias):
    logits = data.put(torch.tensor([[0.0, 1, 0, 1, 2, 0, 3, 0], [3, 0, 2, 0, 1, 0, 1, 0]]))
    options = {"scoring": "sigmoid", "bias": data.put(torch.full([8], bias)), "num_groups": 2}
    ids, _ = check_route(gk, logits, 2, **options)
    assert ids.tolist() == ([[6, 4], [0, 2]] if bias == -2 else [[0, 1], [0, 1]])


def test_a_group_counts_by_its_two_best(gk, data):
    logits = data.put(torch.tensor([[9.0, 0, 0, 0, 5, 5, -9, -9, 4, 4, 4, 4]]))
    assert check_route(gk, logits, 2, scoring=None, num_groups=3)[0].tolist() == [[4, 5]]


@pytest.mark.memcheck
def test_a_group_may_count_by_its_best(gk, data):
    logits = data.put(torch.tensor([[5.0, 5, -9, -9, 9, 0, 0, torch.nan, 4, 4, 4, 4]]))
    ids, _ = check_route(gk, logits, 2, scoring=None, num_groups=3, group_score="max")
    assert ids.tolist() == [[4, 5]]
    with pytest.raises(
        ValueError, match="group_score is 'sum', but must be one of 'top_two', 'max'"
    ):
        gk.route(logits, 2, group_score="sum")


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid", "sqrt_softplus"])
def test_extreme_logits_give_finite_weights(gk, data, scoring):
    logits = data.put(torch.tensor([[-torch.inf, 3e4, -3e4, 1.0], [-3e4] * 4]))
    _, weights = gk.route(logits, 2, scoring=scoring)
    _, expected = expect(reference.route, logits, 2, scoring=scoring)
    torch.testing.assert_close(weights.cpu(), expected.float())


def compare_with_router(gk, data, router, top_k, **options):
    experts = len(router.weight)
    router.weight.copy_(torch.eye(experts))  # so that its input is its logits
    logits, weights, ids = router(clear_cut(torch.randn(200, experts), top_k, **options))
    ours = gk.route(data.put(logits), top_k, **options)

    def by_expert(ids, weights):
        return torch.zeros_like(logits).scatter(1, ids.cpu().long(), weights.cpu())

    torch.testing.assert_close(by_expert(*ours), by_expert(ids, weights), rtol=1e-5, atol=0)


@torch.no_grad()
def test_the_routers_of_transformers(gk, data):
    """In one test, since importing transformers takes seconds in each process."""
    from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek
    from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen

    for normalize in (True, False):
        shared = {"num_experts_per_tok": 8, "norm_topk_prob": normalize}
        config = deepseek.DeepseekV3Config(
            hidden_size=256,
            n_routed_experts=256,
            n_group=8,
            topk_group=4,
            routed_scaling_factor=2.5,
            **shared,
        )
        router = deepseek.DeepseekV3TopkRouter(config)
        bias = data.put(router.e_score_correction_bias.normal_(std=0.1))
        options = MODELS["DeepSeek-V3"][2]
        compare_with_router(gk, data, router, 8, bias=bias, normalize=normalize, **options)

        config = qwen.Qwen3MoeConfig(hidden_size=128, num_experts=128, **shared)
        compare_with_router(gk, data, qwen.Qwen3MoeTopKRouter(config), 8, normalize=normalize)
