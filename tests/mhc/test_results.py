"""A C caller chooses where results lie. The binding's ops let Python do the same."""

import pytest

from ..support.checks import assert_gaps_untouched, assert_same_bits, assert_untouched
from ..support.data import BF16, F32, LAYOUTS
from .support import as_tuple, post_inputs, pre_inputs

OPS = ["mhc_pre_saving", "mhc_post", "mhc_pre_backward", "mhc_post_backward"]


def arguments_of(ops, data, name, dtype):
    if "post" in name:
        inputs = post_inputs(data, [5], 72, dtype)
        return inputs if name == "mhc_post" else (*inputs, data.normal((5, 4, 72), dtype))
    inputs = pre_inputs(data, [5], 72, dtype)
    if name == "mhc_pre_saving":
        return (*inputs, 20, 1e-6, 1e-6)
    *results, saved = ops.mhc_pre_saving(*inputs, 20, 1e-6, 1e-6)
    return (*inputs, saved, *(data.normal(r.shape, r.dtype) for r in results), 20, 1e-6)


@pytest.mark.memcheck
@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_results_in_any_layout(ops, data, name, dtype, layout):
    arguments = arguments_of(ops, data, name, dtype)
    expected = as_tuple(getattr(ops, name)(*arguments))
    results = [data.nans(wanted.shape, wanted.dtype, layout) for wanted in expected]
    getattr(ops, f"{name}_out")(*results, *arguments)
    assert_same_bits(results, expected)
    for result in results:
        assert_gaps_untouched(result)


def test_a_result_may_not_overlap_an_input(ops, data):
    y, streams, post, comb = post_inputs(data, [5], 72)
    with pytest.raises(RuntimeError, match=r"ValueError: out\b.*\bstreams"):
        ops.mhc_post_out(streams, y, streams, post, comb)


def test_results_may_not_overlap_each_other(ops, data):
    comb, x = data.nans((5, 4, 4), F32), data.nans((5, 72), BF16)
    with pytest.raises(RuntimeError, match=r"ValueError: comb\b.*\bpost"):
        ops.mhc_pre_out(comb[:, 0], comb, x, *pre_inputs(data, [5], 72), 20, 1e-6, 1e-6)
    assert_untouched(comb)
    assert_untouched(x)
