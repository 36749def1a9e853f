"""One typical call of each kind, for the promises that hold for all of them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from ..support.checks import tensors_in
from ..support.data import BF16, F32

N, K = 384, 1024


@dataclass
class Call:
    function: Callable
    inputs: tuple

    def __call__(self):
        return self.function(*self.inputs)

    @property
    def tensors(self):
        return tensors_in(self.inputs)

    def load(self, other):
        for tensor, value in zip(self.tensors, other.tensors, strict=True):
            tensor.copy_(value)


def _gemm(gk, data, m, dtype=torch.float8_e4m3fn):
    def function(a, b, bias, c):
        return gk.gemm(a, b, bias=bias, c=c, alpha=0.5, activation="silu")

    a, b = data.operand((m, K), dtype=dtype), data.weight((N, K), dtype=dtype)
    return Call(function, (a, b, data.normal([N]), data.normal((m, N))))


def _linear(gk, data, m):
    return Call(gk.linear, (data.normal((m, K)), data.weight((N, K)), data.normal([N])))


def _grouped(gk, data, m, dtype=torch.float8_e4m3fn):
    offsets = data.put(torch.randint(m // 8, m, [4]).sort().values.int())
    a, b = data.operand((m, K), dtype=dtype), data.weight((4, N, K), dtype=dtype)
    return Call(gk.grouped_gemm, (a, b, offsets))


def _masked(gk, data, m):
    def function(a, b, counts):
        return gk.grouped_gemm(a, b, counts=counts)

    counts = data.put(torch.randint(1, m, [4]).int())
    return Call(function, (data.operand((4, m, K)), data.weight((4, N, K)), counts))


def _quantize_transposed(gk, data, m):
    def function(x, offsets):
        casts = gk._gemm.transposed.quantize_transposed(x, offsets, straight=True)
        return casts.block_ends, *casts.transposed, *casts.straight

    offsets = data.put(torch.randint(m // 8, m, [4]).sort().values.int())
    return Call(function, (data.normal((m, N)), offsets))


def _k_grouped(gk, data):
    def function(a, b, block_ends):
        return gk._gemm.transposed.k_grouped_gemm(a, b, block_ends, BF16)

    block_ends = data.put(torch.randint(1, K // 128, [3]).sort().values.int())
    return Call(function, (data.operand((40, K)), data.operand((N, K)), block_ends))


def _route(gk, data, m):
    def function(logits, bias):
        return gk.route(logits, 4, scoring="sigmoid", bias=bias, num_groups=4, top_groups=2)

    return Call(function, (data.normal((m, 64), F32), data.normal([64], F32, 0.1)))


def _moe(gk, data, m, dtype=torch.float8_e4m3fn):
    return Call(gk.moe, data.layer(m, 256, 128, experts=8, top_k=2, dtype=dtype))


def _norm(gk, data, m):
    def function(x, weight, bias, residual):
        return gk.quantize_layer_norm(x, weight, bias, residual=residual)

    return Call(function, tuple(map(data.normal, [(m, K), [K], [K], (m, K)])))


def _per_head(gk, data, dtype):
    def function(a, b):
        return gk.einsum(a, b, "batch head k, head n k -> batch head n")

    a, b = data.operand((5, 3, 256), dtype=dtype), data.weight((3, N, 256), dtype=dtype)
    return Call(function, (a, b))


CALLS = {
    "quantize": lambda gk, data: Call(gk.quantize, (data.normal((37, K)),)),
    "quantize per tensor": lambda gk, data: Call(
        lambda x: gk.quantize(x, block=(None, None)), (data.normal((300, K)),)
    ),
    "quantize_layer_norm": lambda gk, data: _norm(gk, data, 37),
    "quantize_rms_norm": lambda gk, data: Call(gk.quantize_rms_norm, (data.normal((37, K)),)),
    "quantize_gated": lambda gk, data: Call(
        lambda x: gk.quantize_gated(*x.chunk(2, -1)), (data.normal((37, K)),)
    ),
    "einsum": lambda gk, data: _per_head(gk, data, torch.float8_e4m3fn),
    "einsum in bf16": lambda gk, data: _per_head(gk, data, BF16),
    "dequantize": lambda gk, data: Call(gk.dequantize, (data.operand((37, K)),)),
    "gemm, few rows": lambda gk, data: _gemm(gk, data, 4),
    "gemm, many rows": lambda gk, data: _gemm(gk, data, 200),
    "gemm in bf16": lambda gk, data: _gemm(gk, data, 40, BF16),
    "gemm on cuBLASLt": lambda gk, data: Call(gk.gemm, (data.normal((40, K)), data.normal((N, K)))),
    "linear, few rows": lambda gk, data: _linear(gk, data, 4),
    "linear, many rows": lambda gk, data: _linear(gk, data, 200),
    "grouped_gemm": lambda gk, data: _grouped(gk, data, 200),
    "grouped_gemm in bf16": lambda gk, data: _grouped(gk, data, 40, BF16),
    "grouped_gemm, masked": lambda gk, data: _masked(gk, data, 40),
    "quantize_transposed": lambda gk, data: _quantize_transposed(gk, data, 200),
    "k_grouped_gemm": _k_grouped,
    "route": lambda gk, data: _route(gk, data, 37),
    "moe, few tokens": lambda gk, data: _moe(gk, data, 4),
    "moe, many tokens": lambda gk, data: _moe(gk, data, 600),
    "moe in bf16": lambda gk, data: _moe(gk, data, 40, BF16),
}


def hold_the_stream(milliseconds):
    """Calls made meanwhile queue up, and then run back to back."""
    torch.cuda._sleep(int(2e6 * milliseconds))
