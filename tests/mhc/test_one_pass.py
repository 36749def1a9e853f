"""With many tokens, the kernel that multiplies the streams by `fn` collapses them too.

`max_sms` makes few tokens take enough turns. The emulator runs one block at a time, so there only a
token's last band finds the others' sums, and the second kernel must collapse the rest.
"""

import pytest
import torch

from ..support.checks import assert_gaps_untouched, assert_same_bits
from ..support.data import BF16, F16, F32, FLOATS, LAYOUTS
from .support import check_values, pre_inputs


def in_short_calls(gk, streams, *weights):
    parts = [gk.mhc_pre(part, *weights) for part in streams.split(48)]
    return [torch.cat(results) for results in zip(*parts, strict=True)]


def check_one_pass(gk, inputs, max_sms):
    with gk.configure(max_sms=max_sms):
        results = check_values(gk, "mhc_pre", inputs)
    assert_same_bits(results, in_short_calls(gk, *inputs))


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("tokens", "cols", "max_sms"), [(65, 120, 1), (215, 8, 2), (131, 384, 3), (251, 264, 6)]
)
def test_values_and_the_bits_of_short_calls(gk, data, dtype, tokens, cols, max_sms):
    check_one_pass(gk, pre_inputs(data, [tokens], cols, dtype), max_sms)


@pytest.mark.parametrize(("dtype", "cols"), [(BF16, 4096), (F16, 7168), (F32, 8192), (BF16, 8200)])
def test_rows_up_to_and_past_the_widest_that_are_held(gk, data, dtype, cols):
    bands = -(-cols * dtype.itemsize // 512)
    check_one_pass(gk, pre_inputs(data, [66], cols, dtype), bands)


@pytest.mark.gpu
@pytest.mark.parametrize("cols", [4096, 7168])
def test_a_long_prompt_beside_other_work(gk, data, cols):
    """Products on another stream take SMs, so that blocks start at different times."""
    inputs, square = pre_inputs(data, [4096], cols), data.normal((4096, 4096), F32)
    expected, other = in_short_calls(gk, *inputs), torch.cuda.Stream()
    other.wait_stream(torch.cuda.current_stream())
    for products in (0, 1, 8):
        with torch.cuda.stream(other):
            for _ in range(products):
                torch.mm(square, square)
        assert_same_bits(gk.mhc_pre(*inputs), expected)


@pytest.mark.parametrize("token", [3, 37, 149])
def test_a_nan_that_looks_like_a_missing_sum(gk, data, token):
    """A CPU keeps a NaN's bits, so on the emulator a warp gives up at this token's turn."""
    inputs = pre_inputs(data, [150], 128, F32)
    expected = gk.mhc_pre(*inputs)
    inputs[0].view(torch.int32)[token] = -1
    with gk.configure(max_sms=1):
        results = gk.mhc_pre(*inputs)
    others = [each for each in range(150) if each != token]
    assert_same_bits([each[others] for each in results], [each[others] for each in expected])
    assert all(each[token].isnan().all() for each in results)


@pytest.mark.memcheck
@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_streams_and_results_in_any_layout(gk, ops, data, layout):
    streams, *weights = pre_inputs(data, [83], 72)
    expected = gk.mhc_pre(streams, *weights)
    results = [data.nans(wanted.shape, wanted.dtype, layout) for wanted in expected]
    with gk.configure(max_sms=1):
        assert_same_bits(gk.mhc_pre(data.put(streams, layout), *weights), expected)
        ops.mhc_pre_out(*results, streams, *weights, 20, 1e-6, 1e-6)
    assert_same_bits(results, expected)
    for result in results:
        assert_gaps_untouched(result)
