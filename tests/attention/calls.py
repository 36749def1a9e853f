"""What the promises run of this family: see support/calls.py."""

import torch

from ..support.calls import Call
from ..support.data import F32
from .formula import inputs_of
from .support import paged_inputs

NAMES = ("q", "k_cache", "v_cache", "page_table")


def _attention(gk, data, tokens):
    def function(q, k, v, sinks):
        return gk.attention(q, k, v, causal=True, sinks=sinks)

    return Call(function, (*inputs_of(data, tokens, tokens + 9).values(), data.normal([4], F32)))


def _attention_backward(gk, data):
    call = _attention(gk, data, 20)

    def function(q, *rest):
        out = call.function(leaf := q.detach().requires_grad_(), *rest)
        return torch.autograd.grad(out, leaf, q)

    return Call(function, call.inputs)


def _paged(gk, data, longest):
    """The lengths differ from call to call, and the shapes do not."""
    inputs = paged_inputs(data, [longest] * 3, 2, unused=0.0)
    lengths = data.put(torch.randint(longest, [3], dtype=torch.int32))

    def function(*tensors):
        return gk.paged_attention(*tensors, softcap=30.0, return_lse=True)

    return Call(function, (*map(inputs.get, NAMES), lengths))


def _append(gk, data):
    inputs = paged_inputs(data, [20, 7], 2, heads=(2, 2), unused=0.0)

    def function(k, *rest):
        return gk.append_kv(k, -k, *rest)

    return Call(function, (*map(inputs.get, NAMES), inputs["lengths"]))


def _rope(gk, data):
    return Call(gk.rope, (data.normal((2, 5, 3, 64)), data.normal((9, 32)), data.normal((9, 32))))


def _rope_append(gk, data):
    inputs = paged_inputs(data, [20, 7], 2, heads=(2, 2), unused=0.0)

    def function(weight, *tensors):
        return gk.rope_append(*tensors, q_weight=weight)

    q, *rest = map(inputs.get, NAMES)
    angles = data.normal((20, 32)), data.normal((20, 32))
    return Call(function, (data.normal([64]), q, -q, 2 * q, *angles, *rest, inputs["lengths"]))


def _merge(gk, data):
    return Call(gk.merge_attention, (data.normal((3, 5, 4, 64)), data.normal((3, 5, 4), F32)))


CALLS = {
    "attention": lambda gk, data: _attention(gk, data, 20),
    "attention, many tokens": lambda gk, data: _attention(gk, data, 200),
    "paged attention": lambda gk, data: _paged(gk, data, 40),
    "paged attention, many keys": lambda gk, data: _paged(gk, data, 700),
    "merge attention": _merge,
    "rope": _rope,
    "rope and append": _rope_append,
}
DIFFERENTIABLE = ["attention", "attention, many tokens", "rope"]
WRITING_CACHES = ["rope and append"]
FURTHER_CALLS = {"append kv": _append, "attention backward": _attention_backward}
