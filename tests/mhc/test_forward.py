"""The values of `mhc_pre` and `mhc_post`."""

import pytest
import torch

from ..support.checks import assert_close, assert_same_bits
from ..support.data import BF16, F16, F32, FLOATS, LAYOUTS
from . import reference
from .support import INPUTS, TOLERANCES, as_tuple, check_values, in_float64, pre_inputs

each_call = pytest.mark.parametrize("name", INPUTS)


@pytest.mark.memcheck
@each_call
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("tokens", "cols"), [(1, 520), (5, 77), (18, 1032), (33, 3), (7, 1030)])
def test_ragged_sizes(gk, data, name, dtype, tokens, cols):
    check_values(gk, name, INPUTS[name](data, [tokens], cols, dtype))


@each_call
@pytest.mark.parametrize(("tokens", "cols"), [(16, 4096), (2, 7168)])
def test_the_sizes_of_real_models(gk, data, name, tokens, cols):
    check_values(gk, name, INPUTS[name](data, [tokens], cols))


@pytest.mark.parametrize("dtype", FLOATS)
def test_enough_tokens_to_go_round_the_ring(gk, data, dtype):
    tokens = 5500 if data.device == "cuda" else 700  # the emulator's smaller GPU needs fewer
    check_values(gk, "mhc_pre", pre_inputs(data, [tokens], 24, dtype))


@each_call
@pytest.mark.parametrize(("dtype", "weight_type"), [(BF16, BF16), (F16, F16), (F32, BF16)])
@pytest.mark.parametrize("cols", [72, 75])
def test_weights_of_16_bits(gk, data, name, dtype, weight_type, cols):
    check_values(gk, name, INPUTS[name](data, [6], cols, dtype, weight_type))


@pytest.mark.memcheck
@each_call
@pytest.mark.parametrize("layout", LAYOUTS[1:])
@pytest.mark.parametrize("place", range(4))
def test_layouts_change_no_bits(gk, data, name, layout, place):
    inputs = list(INPUTS[name](data, [2, 3], 72))
    expected = getattr(gk, name)(*inputs)
    inputs[place] = data.put(inputs[place], layout)
    assert_same_bits(getattr(gk, name)(*inputs), expected)


@each_call
@pytest.mark.parametrize("tokens", [(), (2, 1, 3, 2)])
def test_any_axes_of_tokens(gk, data, name, tokens):
    check_values(gk, name, INPUTS[name](data, tokens, 40))


def test_streams_that_are_one_expanded_tensor(gk, data):
    streams, *weights = pre_inputs(data, [3, 2], 64)
    streams = streams[:, :, :1].expand(-1, -1, 4, -1).transpose(0, 1)
    check_values(gk, "mhc_pre", (streams, *weights))
    post, comb, x = gk.mhc_pre(streams, *weights)
    check_values(gk, "mhc_post", (x, streams, post, comb))


@pytest.mark.parametrize(
    "options",
    [{"rounds": 1}, {"rounds": 2, "eps": 0.05}, {"norm_eps": 0.5}, {"eps": 0.0, "norm_eps": 0.0}],
    ids=str,
)
def test_settings(gk, data, options):
    check_values(gk, "mhc_pre", pre_inputs(data, [9], 48, F32), **options)


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_product_keeps_every_bit_of_fp32(gk, data, dtype):
    """The leading 16 bits of the weights cancel, so only their last bits reach the logits."""
    streams = data.put(torch.ones(1, 4, 2, dtype=dtype))
    low = torch.randint(-100, 100, (24, 1)) * 2.0**-23
    fn = torch.cat(
        [1.5 + 2.0**-9 + low, torch.full((24, 1), -1.5 - 2.0**-9), torch.zeros(24, 6)], 1
    )
    scale, base = torch.full([3], 2.0**17), torch.zeros(24)
    check_values(gk, "mhc_pre", (streams, *data.put((fn, scale, base))))


def test_extreme_logits_stay_finite(gk, data):
    streams, fn, scale, base = pre_inputs(data, [8], 32, F32)
    base = data.put(torch.randint(-1, 2, [24]) * 500.0)
    inputs = streams, fn, 0 * scale, base
    for result, wanted in zip(
        gk.mhc_pre(*inputs), reference.mhc_pre(*in_float64(inputs)), strict=True
    ):
        assert_close(result, wanted, TOLERANCES[F32])


def test_streams_of_zeros(gk, data):
    streams, *weights = pre_inputs(data, [3], 32)
    check_values(gk, "mhc_pre", (0 * streams, *weights))


@each_call
def test_a_token_does_not_depend_on_the_others(gk, data, name):
    inputs = INPUTS[name](data, [37], 520)
    with_tokens = 1 if name == "mhc_pre" else 4
    inputs[0][20, ..., 5], inputs[0][22, ..., 0] = torch.nan, torch.inf
    together = as_tuple(getattr(gk, name)(*inputs))
    alone = getattr(gk, name)(*(t[21:22] for t in inputs[:with_tokens]), *inputs[with_tokens:])
    assert_same_bits(alone, [result[21:22] for result in together])
    assert all(result[20].isnan().any() and result[21].isfinite().all() for result in together)


@each_call
@pytest.mark.parametrize(("tokens", "cols"), [((0,), 16), ((2, 0), 16), ((0, 2), 0), ((3,), 0)])
def test_empty_sizes(gk, data, name, tokens, cols):
    inputs = INPUTS[name](data, tokens, cols)
    results = as_tuple(getattr(gk, name)(*inputs))
    expected = as_tuple(getattr(reference, name)(*in_float64(inputs)))
    assert [result.shape for result in results] == [wanted.shape for wanted in expected]


def test_without_columns_the_gates_follow_base(gk, data):
    streams, fn, scale, base = pre_inputs(data, [3], 0)
    zeros = torch.zeros(3, 4, 1), torch.zeros(24, 4)
    expected = reference.mhc_pre(*in_float64((*zeros, scale, base)))
    for result, wanted in zip(gk.mhc_pre(streams, fn, scale, base)[:2], expected[:2], strict=True):
        assert_close(result, wanted, TOLERANCES[F32])


@pytest.mark.gpu
@pytest.mark.huge
def test_streams_past_32_bit_offsets(gk, data):
    last, *weights = pre_inputs(data, [3], 4096)
    streams = last.new_zeros(2**17 + 3, 4, 4096)
    streams[-3:] = last

    def step(streams):
        post, comb, x = gk.mhc_pre(streams, *weights)
        return gk.mhc_post(x, streams, post, comb)

    assert_same_bits(step(streams)[-3:], step(last))
