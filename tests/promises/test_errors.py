"""Bad arguments that any call can get. Each family's test_errors.py has those of its own."""

import contextlib

import pytest
from torch.utils._pytree import tree_flatten

from ..support.calls import offered
from ..support.checks import check_gemm
from ..support.errors import assert_refused

CALLS = {name: make for name, make in offered("CALLS").items() if "many" not in name}
every_call = pytest.mark.parametrize("name", CALLS)


def with_each_input_spoilt(call, spoil):
    leaves, structure = tree_flatten(call.inputs)
    for place, leaf in enumerate(leaves):
        yield structure.unflatten([*leaves[:place], spoil(leaf), *leaves[place + 1 :]])


@every_call
def test_what_is_not_a_tensor_is_named(gk, data, name):
    call = CALLS[name](gk, data)
    for inputs in with_each_input_spoilt(call, lambda tensor: "text"):
        with pytest.raises(TypeError, match=r"^[\w.]+ has type str, but must be a tensor"):
            call.function(*inputs)


@every_call
@pytest.mark.parametrize("spoil", [lambda t: t.flatten()[0], lambda t: t[None]], ids=["0", "+1"])
def test_results_are_made_for_any_rank_so_that_the_core_speaks(gk, data, name, spoil):
    call = CALLS[name](gk, data)
    for inputs in with_each_input_spoilt(call, spoil):
        with contextlib.suppress(ValueError):  # some inputs may have that rank
            call.function(*inputs)


@pytest.mark.parametrize(
    ("settings", "exception"),
    [({"max_sms": -1}, ValueError), ({"max_sms": 2.5}, TypeError)],
    ids=str,
)
def test_a_bad_setting_is_refused_and_not_kept(gk, data, settings, exception):
    assert_refused(gk.configure, settings, *settings, exception)
    check_gemm(gk, data, data.operand((6, 256)), data.weight((200, 256)))
