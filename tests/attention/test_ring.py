"""`ring_attention` in four processes, against float64 attention over the whole sequence."""

import functools

import pytest
import torch
import torch.distributed as dist

from ..moe.ranks import found_by, spawn
from ..support.checks import assert_same_bits
from ..support.data import F32, Data
from .formula import assert_as_good_as_the_formula, inputs_of, results_of

TOKENS = 168
MEMBERS = {1: [2], 2: [1, 3], 3: [0, 1, 3], 4: [0, 1, 2, 3]}
FORMS = {"whole": {}, "causal": {"causal": True}, "zigzag": {"causal": True, "zigzag": True}}


@functools.cache
def whole():
    torch.manual_seed(0)
    data = Data("cpu")
    inputs = inputs_of(data, TOKENS, TOKENS, sizes=(32, 16))
    inputs |= {"sinks": data.normal([4], F32), "scale": 0.3, "softcap": 4.0}
    return inputs, data.normal((2, TOKENS, 4, 16)), data.normal((2, TOKENS, 4))


def tokens_of(index, ranks, form):
    if form != "zigzag":
        return torch.arange(TOKENS).chunk(ranks)[index]
    parts = torch.arange(TOKENS).chunk(2 * ranks)
    return torch.cat([parts[index], parts[-1 - index]])


def every_form(rank):
    (inputs, *gradients), found = whole(), {}
    for ranks, members in MEMBERS.items():
        group = dist.new_group(members)
        for form, options in FORMS.items() if rank.index in members else ():
            own = tokens_of(members.index(rank.index), ranks, form)
            arguments = inputs | {name: inputs[name][:, own].to(rank.device) for name in "qkv"}
            arguments |= options | {"sinks": inputs["sinks"].to(rank.device), "return_lse": True}
            attend = functools.partial(rank.gk.ring_attention, group=group)
            given = [each[:, own] for each in gradients]
            found[ranks, form] = [results_of(attend, arguments, *given) for _ in range(2)]
    return found


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def found(request, made_once):
    """On CUDA the four ranks share one GPU."""
    run = functools.partial(spawn, [every_form], "gloo", request.param, 4)
    return found_by(every_form, made_once(f"ring-{request.param}", run))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("ranks", MEMBERS)
def test_the_ranks_give_the_whole_and_repeat_their_bits(found, ranks, form):
    parts, again = zip(*(found[member][ranks, form] for member in MEMBERS[ranks]), strict=True)
    assert_same_bits(parts, again)
    order = torch.cat([tokens_of(index, ranks, form) for index in range(ranks)]).argsort()
    joined = {"sinks": sum(part["sinks"] for part in parts)}
    for name in ("out", "lse", "q", "k", "v"):
        joined[name] = torch.cat([part[name] for part in parts], 1)[:, order]
    inputs, *gradients = whole()
    assert_as_good_as_the_formula(joined, inputs | FORMS[form], *gradients)


@pytest.mark.parametrize(
    "tokens, options, message",
    [((5, 5), FORMS["zigzag"], "5 tokens"), ((4, 6), FORMS["causal"], "6 tokens")],
)
def test_parts_that_do_not_fit_are_refused_before_any_message(gk, tokens, options, message):
    with pytest.raises(ValueError, match=message):
        gk.ring_attention(**inputs_of(Data("cpu"), *tokens), **options)
