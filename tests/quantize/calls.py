"""What the promises run of this family: see support/calls.py."""

import torch

from ..support.calls import Call, relu_gate_or_skip

N, K = 384, 1024


def _quantize_transposed(gk, data, m):
    def function(x, offsets):
        casts = gk._quantize.transposed.quantize_transposed(x, offsets, straight=True)
        return casts.block_ends, *casts.transposed, *casts.straight

    offsets = data.put(torch.randint(m // 8, m, [4]).sort().values.int())
    return Call(function, (data.normal((m, N)), offsets))


def _norm(norm, data, m):
    def function(x, weight, bias, residual):
        return norm(x, weight, bias, residual=residual)

    return Call(function, tuple(map(data.normal, [(m, K), [K], [K], (m, K)])))


def _custom(gk, data):
    gate = relu_gate_or_skip(data.device)
    halves = data.normal((5, 256)), data.normal((5, 256))
    return Call(lambda *halves: gk.quantize_gated(*halves, activation=gate), halves)


def _from_awq(gk, data):
    words = data.put(torch.zeros(128, 16).int())
    return lambda x: gk.dequantize(gk.from_awq(words, words[:32], x))


def _custom_gate(gk, data):
    up = data.normal((32, 128))
    return lambda x: gk.quantize_gated(x, up, activation=torch.tanh).scale


CALLS = {
    "quantize": lambda gk, data: Call(gk.quantize, (data.normal((37, K)),)),
    "quantize per tensor": lambda gk, data: Call(
        lambda x: gk.quantize(x, block=(None, None)), (data.normal((300, K)),)
    ),
    "quantize_layer_norm": lambda gk, data: _norm(gk.quantize_layer_norm, data, 37),
    "quantize_rms_norm": lambda gk, data: Call(gk.quantize_rms_norm, (data.normal((37, K)),)),
    "rms_norm": lambda gk, data: Call(gk.rms_norm, (data.normal((37, K)), data.normal([K]))),
    "layer_norm": lambda gk, data: _norm(gk.layer_norm, data, 37),
    "quantize_gated": lambda gk, data: Call(gk.quantize_gated, data.normal((37, K)).chunk(2, -1)),
    "dequantize": lambda gk, data: Call(gk.dequantize, (data.operand((37, K)),)),
    "quantize_transposed": lambda gk, data: _quantize_transposed(gk, data, 200),
}
DIFFERENTIABLE = ["rms_norm", "layer_norm"]
FURTHER_CALLS = {"custom quantiser": _custom}
FUNCTIONS_OF_X = {
    "quantize_packed": lambda gk, data: lambda x: gk.dequantize(gk.quantize_packed(x, "int4")),
    "from_awq": _from_awq,
    "rms_norm": lambda gk, data: gk.rms_norm,
    "a custom gate": _custom_gate,
}
