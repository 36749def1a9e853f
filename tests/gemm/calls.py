"""What the promises run of this family: see support/calls.py."""

import torch

from ..support.calls import Call
from ..support.data import BF16
from ..support.reference import E4M3

N, K = 384, 1024


def _gemm(gk, data, m, dtype=torch.float8_e4m3fn):
    def function(a, b, bias, c):
        return gk.gemm(a, b, bias=bias, c=c, alpha=0.5, activation="silu")

    a, b = data.operand((m, K), dtype=dtype), data.weight((N, K), dtype=dtype)
    return Call(function, (a, b, data.normal([N]), data.normal((m, N))))


def _linear(gk, data, m):
    return Call(gk.linear, (data.normal((m, K)), data.weight((N, K)), data.normal([N])))


def _with_steps(gk, data):
    def function(x, first, terms, second):
        return gk.linear(gk.linear(x, first, norm_weight=terms, gated=True), second, residual=x)

    weights = data.weight((2 * N, K)), data.weight((K, N))
    return Call(function, (data.normal((3, K)), weights[0], data.normal([K]), weights[1]))


def _grouped(gk, data, m, dtype=torch.float8_e4m3fn):
    offsets = data.put(torch.randint(m // 8, m, [4]).sort().values.int())
    a, b = data.operand((m, K), dtype=dtype), data.weight((4, N, K), dtype=dtype)
    return Call(gk.grouped_gemm, (a, b, offsets))


def _masked(gk, data, m):
    def function(a, b, counts):
        return gk.grouped_gemm(a, b, counts=counts)

    counts = data.put(torch.randint(1, m, [4]).int())
    return Call(function, (data.operand((4, m, K)), data.weight((4, N, K)), counts))


def _k_grouped(gk, data):
    def function(a, b, block_ends):
        return gk._gemm.k_grouped.k_grouped_gemm(a, b, block_ends, BF16)

    block_ends = data.put(torch.randint(1, K // 128, [3]).sort().values.int())
    return Call(function, (data.operand((40, K)), data.operand((N, K)), block_ends))


def _per_head(gk, data, dtype):
    def function(a, b):
        return gk.einsum(a, b, "batch head k, head n k -> batch head n")

    a, b = data.operand((5, 3, 256), dtype=dtype), data.weight((3, N, 256), dtype=dtype)
    return Call(function, (a, b))


def _into_out(gk, data, accumulates=False):
    def function(a, b, out):
        return gk.gemm(a, b, c=out if accumulates else None, out=out)

    return Call(function, (data.operand((9, 256)), data.weight((128, 256)), data.normal((9, 128))))


def _grouped_into_out(gk, data):
    def function(a, b, offsets, out):
        return gk.grouped_gemm(a, b, offsets, out=out)

    a, b = data.operand((9, 256)), data.weight((2, 128, 256))
    return Call(function, (a, b, data.indices([2, 7]), data.normal((9, 128))))


def _four_bit_linear(gk, data):
    weight = gk.quantize_packed(data.normal((40, 96)), "uint4")
    return Call(lambda x: gk.linear(x, weight), (data.normal((9, 96)),))


def _with_plain(function, requires_grad=False):
    def make(gk, data):
        plain = data.normal((32, 128)).requires_grad_(requires_grad)
        return lambda x: function(gk, x, plain)

    return make


CALLS = {
    "einsum": lambda gk, data: _per_head(gk, data, torch.float8_e4m3fn),
    "einsum in bf16": lambda gk, data: _per_head(gk, data, BF16),
    "gemm, few rows": lambda gk, data: _gemm(gk, data, 4),
    "gemm, many rows": lambda gk, data: _gemm(gk, data, 200),
    "gemm in bf16": lambda gk, data: _gemm(gk, data, 40, BF16),
    "gemm on cuBLASLt": lambda gk, data: Call(gk.gemm, (data.normal((40, K)), data.normal((N, K)))),
    "linear, few rows": lambda gk, data: _linear(gk, data, 4),
    "linear, many rows": lambda gk, data: _linear(gk, data, 200),
    "linear with its steps": _with_steps,
    "grouped_gemm": lambda gk, data: _grouped(gk, data, 200),
    "grouped_gemm in bf16": lambda gk, data: _grouped(gk, data, 40, BF16),
    "grouped_gemm, masked": lambda gk, data: _masked(gk, data, 40),
    "k_grouped_gemm": _k_grouped,
}
DIFFERENTIABLE = ["linear, few rows", "linear, many rows", "linear with its steps"]
WRITING_CALLS = {
    "gemm into out": _into_out,
    "gemm into c": lambda gk, data: _into_out(gk, data, accumulates=True),
    "grouped into out": _grouped_into_out,
}
FURTHER_CALLS = {"4-bit linear": _four_bit_linear}
FUNCTIONS_OF_X = {
    "linear": _with_plain(lambda gk, x, plain: gk.linear(x, plain)),
    "linear's weight": _with_plain(lambda gk, x, plain: gk.linear(plain, x, compute_dtype=E4M3)),
    "linear in training": _with_plain(lambda gk, x, plain: gk.linear(x, plain), requires_grad=True),
    "4-bit": _with_plain(lambda gk, x, plain: gk.linear(x, gk.quantize_packed(plain, "nf4"))),
    "gemm": _with_plain(lambda gk, x, plain: gk.gemm(x, plain)),
}
