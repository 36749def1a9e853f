"""The portable kernels' plans, for GPUs that the tests have never run on."""

import math
import random

import numpy as np
import pytest

from .support import RESERVED_PER_BLOCK, assert_tiles_cover_once, size

# SMs, and the KB of shared memory of each.
GPUS = {"A100": (108, 164), "RTX 3060": (28, 100), "L40S": (142, 100), "B200": (148, 228)}
every_gpu = pytest.mark.parametrize("gpu", GPUS.values(), ids=GPUS)


def instances(planner):
    return range(planner.library.portable_count())


@pytest.mark.parametrize("layout", ["dense", "offsets", "masked"])
@pytest.mark.parametrize("seed", range(20))
def test_plans_cover_each_tile_once(planner, seed, layout):
    rng = random.Random(seed)
    most, groups = size(rng, 2000), 0 if layout == "dense" else size(rng, 12)
    counts = np.array([rng.choice([0, 1, size(rng, most), most]) for _ in range(groups)] or [most])
    masked = layout == "masked"
    m = max(1, int(counts.max() if masked else counts.sum()))
    starts = np.zeros_like(counts) if masked else counts.cumsum() - counts
    n, k, max_sms = size(rng, 1000), 32 * size(rng, 100), rng.choice([0, 3])
    like, gpu = rng.choice(instances(planner)), rng.choice(list(GPUS.values()))
    plans = planner.ask_portable(like, m, n, k, groups, masked, max_sms, gpu=gpu)
    for index, plan in enumerate(plans):
        assert max_sms == 0 or plan.blocks <= max_sms
        visits = planner.walk(index, counts.tolist(), portable=True)
        assert_tiles_cover_once(plan, visits, starts, counts, n)


@every_gpu
@pytest.mark.parametrize("shape", [(1, 576, 7168), (300, 4096, 4096), (100_000, 50_257, 16_384)])
def test_every_instance_fits_every_gpu(planner, shape, gpu):
    for like in instances(planner):
        plans = planner.ask_portable(like, *shape, gpu=gpu)
        assert like in {plan.instance for plan in plans}
        for plan in plans:
            staged_sums = (
                4 * min(plan.tokens, 64) * plan.columns * (plan.warps if plan.streamed else 1)
            )
            assert staged_sums < plan.total <= 1024 * gpu[1] - RESERVED_PER_BLOCK


@every_gpu
def test_the_pick_suits_the_rows(planner, gpu):
    picks = [planner.ask_portable(0, m, 4096, 4096, gpu=gpu)[0] for m in (1, 16, 64, 4096)]
    assert [pick.tokens for pick in picks] == [16, 16, 64, 128]


@every_gpu
@pytest.mark.parametrize("n, k", [(1024, 4096), (6144, 4096), (8192, 8192), (28672, 8192)])
def test_a_streamed_pick_gives_the_busiest_sm_the_least_work(planner, n, k, gpu):
    def columns_of_busiest_sm(plan):
        return math.ceil(plan.blocks / gpu[0]) * plan.columns

    for like in instances(planner):
        pick, *plans = planner.ask_portable(like, 16, n, k, gpu=gpu)
        if streamed := [plan for plan in plans if plan.streamed]:
            assert pick.streamed and pick.warps >= 4
            assert columns_of_busiest_sm(pick) == min(map(columns_of_busiest_sm, streamed))


@every_gpu
def test_batch_invariant_plans_never_share_out_k(planner, gpu):
    plans = planner.ask_portable(0, 1, 576, 7168, invariant=True, gpu=gpu)
    assert not any(plan.streamed or plan.splits > 1 for plan in plans)


def test_a_gpu_that_is_too_old_is_told_so(planner):
    refusal = planner.library.refusal_of
    assert b"cuda:0 has compute capability 7.5, but these kernels need 8.0" in refusal(7, 5)
    assert [refusal(*capability) for capability in [(8, 0), (8, 6), (9, 0), (12, 1)]] == [b""] * 4
