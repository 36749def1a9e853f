"""What the promises run of this family: see support/calls.py."""

import torch

from ..support.calls import Call, relu_gate_or_skip
from ..support.data import BF16, F32


def _route(gk, data, m):
    def function(logits, bias):
        return gk.route(logits, 4, scoring="sigmoid", bias=bias, num_groups=4, top_groups=2)

    return Call(function, (data.normal((m, 64), F32), data.normal([64], F32, 0.1)))


def _moe(gk, data, m, dtype=torch.float8_e4m3fn):
    return Call(gk.moe, data.layer(m, 256, 128, experts=8, top_k=2, dtype=dtype))


def _ungated(gk, data):
    def function(*layer):
        return gk.moe(*layer, gated=False, activation="relu2")

    x, gate_up, *rest = data.layer(40, 256, 128, experts=8, top_k=2, dtype=BF16)
    return Call(function, (x, gate_up[:, :128].contiguous(), *rest))


def _custom(gk, data):
    gate = relu_gate_or_skip(data.device)
    layer = data.layer(5, 256, 128, experts=4, top_k=2)
    return Call(lambda *layer: gk.moe(*layer, activation=gate), layer)


def _with_bias(gk, data):
    def function(bias, *layer):
        return gk.moe(*layer, down_bias=bias, activation=gk.GatedActivation(up_limit=7.0))

    return Call(function, (data.normal((4, 256)), *data.layer(5, 256, 128, experts=4, top_k=2)))


def _moe_of_x(gk, data):
    _, *rest = data.layer(32, 128, 64, experts=2, top_k=1)
    return lambda x: gk.moe(x, *rest)


CALLS = {
    "route": lambda gk, data: _route(gk, data, 37),
    "moe, few tokens": lambda gk, data: _moe(gk, data, 4),
    "moe, many tokens": lambda gk, data: _moe(gk, data, 600),
    "moe in bf16": lambda gk, data: _moe(gk, data, 40, BF16),
    "moe without a gate": _ungated,
}
DIFFERENTIABLE = list(CALLS)
FURTHER_CALLS = {"custom moe": _custom, "moe with a bias": _with_bias}
INNER_OPS = ["moe_with_callback"]
FUNCTIONS_OF_X = {"route": lambda gk, data: lambda x: gk.route(x, 2)[1], "moe": _moe_of_x}
