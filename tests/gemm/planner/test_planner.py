"""The planner and the schedule are host code, so these proofs need no GPU."""

import random

import numpy as np
import pytest

from .support import RESERVED_PER_BLOCK, assert_tiles_cover_once, size

SHARED_BYTES_PER_SM = 228 * 1024


def assert_covers_once(plan, visits, starts, counts, n):
    if plan.splits > 1 or plan.staging == 0:
        assert len(set(visits[:, 0])) == len(visits), "these blocks can take one tile only"
    elif plan.cluster == 2:
        per_block = np.bincount(visits[:, 0], minlength=plan.blocks)
        assert (per_block[::2] == per_block[1::2]).all(), "a pair must move in step"
    assert_tiles_cover_once(plan, visits, starts, counts, n)


def assert_fits(plan, m):
    assert plan.share * (plan.total + RESERVED_PER_BLOCK) <= SHARED_BYTES_PER_SM
    assert max(2, plan.in_flight) <= plan.stages <= 32
    rows = min(m, plan.tokens)
    if plan.gated and plan.swapped:
        staged = plan.splits * -(-rows // plan.splits) * (4 * plan.weights + 16)
    elif plan.parcels:
        staged = plan.warpgroups * -(-plan.width // 64) * 8192
        assert plan.staging > 0 and plan.splits == 1
    elif plan.relays:
        staged = 4 * plan.staging_per_warp
        assert plan.staging > 0 and plan.stages * plan.splits >= plan.k_blocks
    else:
        slot = 16 * (64 if plan.width == 256 else 80 if plan.swapped else 2 * plan.width + 16)
        slot = 4096 if plan.wide and plan.gated else slot
        share = 4 * plan.tokens * plan.weights // (4 * plan.warpgroups)
        owners = -(-4 * plan.warpgroups // plan.splits)
        assert plan.staging_per_warp >= max(slot, (plan.splits - 1) * share)
        assert plan.splits == 1 or owners <= 4, "each needs a barrier"
        staged = owners * plan.slots * plan.staging_per_warp
    token_bytes, weight_bytes = (
        (128 * plan.decoding_depth, 64) if plan.decoding_depth else (128, 128)
    )
    operands = plan.stages * (plan.tokens * token_bytes + plan.weights * weight_bytes)
    assert plan.staging in (0, operands)
    assert max(operands, plan.staging + staged) <= plan.scales
    assert plan.scales + plan.stages * plan.scale_bytes <= plan.barriers - 32
    assert plan.barriers + 16 * plan.stages <= plan.queues
    assert plan.queues + 128 * (2 if plan.wide else 4 * (plan.warpgroups + 1)) <= plan.total
    assert plan.scales % 16 == plan.barriers % 8 == plan.queues % 16 == 0


@pytest.mark.parametrize("seed", range(40))
def test_dense_plans_cover_each_tile_and_k_block_once_and_fit(planner, seed):
    rng = random.Random(seed)
    m, n, k = size(rng, 6000), size(rng, 6000), size(rng, 4000)
    like = rng.choice(planner.instances) if seed % 2 else 0
    for index, plan in enumerate(planner.ask(like, m, n, k, sms=rng.choice([132, 114, 16]))):
        assert_fits(plan, m)
        assert_covers_once(plan, planner.walk(index, []), np.array([0]), np.array([m]), n)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_grouped_plans_cover_each_tile_and_k_block_once_and_fit(planner, seed, masked):
    rng = random.Random(seed)
    most = size(rng, 5000)
    counts = np.array([rng.choice([0, 1, size(rng, most), most]) for _ in range(size(rng, 12))])
    m = max(1, int(counts.max() if masked else counts.sum() + rng.choice([0, 70])))
    starts = np.zeros_like(counts) if masked else counts.cumsum() - counts
    n, k = size(rng, 1000), size(rng, 1200)
    like = rng.choice(planner.instances)
    for index, plan in enumerate(planner.ask(like, m, n, k, len(counts), masked)):
        assert_fits(plan, m)
        assert_covers_once(plan, planner.walk(index, counts.tolist()), starts, counts, n)


@pytest.mark.parametrize("shape", [(1, 576, 7168), (300, 4096, 4096), (100_000, 50_257, 16_384)])
def test_every_instance_has_a_plan_that_fits(planner, shape):
    for like in planner.instances:
        plans = planner.ask(like, *shape)
        assert like in {plan.instance for plan in plans}
        for plan in plans:
            assert_fits(plan, shape[0])


@pytest.mark.parametrize("max_sms", [1, 2, 7, 100])
@pytest.mark.parametrize("m", [1, 100, 5000])
def test_a_cap_on_sms_bounds_the_blocks(planner, m, max_sms):
    for like in planner.instances:
        assert (
            max(plan.blocks for plan in planner.ask(like, m, 576, 7168, max_sms=max_sms)) <= max_sms
        )


@pytest.mark.parametrize("n", [2048, 7168, 24576])
@pytest.mark.parametrize("m", [1, 16, 64, 300, 4096])
def test_the_pick_suits_the_rows_and_uses_most_of_the_gpu(planner, m, n):
    pick = planner.ask(0, m, n, 7168)[0]
    assert pick.swapped == (m <= 16)
    assert pick.blocks >= 64
    assert m < 4096 or (pick.splits == 1 and pick.tokens * pick.weights >= 128 * 128)


def test_batch_invariant_plans_split_k_only_if_they_relay_their_sums(planner):
    assert planner.ask(0, 1, 576, 7168)[0].splits > 1
    assert not any(plan.relays for plan in planner.ask(0, 1, 576, 7168))
    plans = planner.ask(0, 1, 576, 7168, invariant=True)
    assert plans[0].relays and all(plan.relays == (plan.splits > 1) for plan in plans)


@pytest.mark.parametrize("gated", [False, True])
def test_the_largest_tiles_have_four_stages(planner, gated):
    found = [
        plan
        for like in planner.instances
        for plan in planner.ask(like, 4096, 4096, 4096)
        if plan.wide and plan.weights == 256 and plan.gated == gated
    ]
    assert {plan.stages for plan in found} == {4}


def test_a_plans_text_names_that_plan(planner):
    for like in planner.instances:
        plans = planner.ask(like, 200, 2112, 7168)
        texts = [planner.library.describe(index) for index in range(1, len(plans))]
        assert len(set(texts)) == len(texts)
        assert [planner.library.describe_again(text) for text in texts] == texts


@pytest.mark.parametrize("m", [1, 2, 4])
@pytest.mark.parametrize("k", [128, 384, 4096])
def test_a_whole_tile_of_resident_tokens_lies_within_shared_memory(planner, m, k):
    widths = set()
    for like in planner.instances:
        for index, plan in enumerate(planner.ask(like, m, 256, k)):
            if (room := planner.library.room_after_tokens(index)) >= 0:
                assert room + 32 * m >= 32 * plan.width
                widths.add(plan.width)
    assert widths == {8, 16}
