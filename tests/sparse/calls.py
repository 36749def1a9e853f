"""What the promises run of this family: see support/calls.py."""

from ..support.calls import Call
from ..support.data import BF16
from ..support.reference import E4M3
from .support import sparse_weight


def _parts(gk, data, dtype):
    weight, _ = sparse_weight(gk, data, data.weight((64, 256), dtype=dtype))
    return (weight.data, weight.indices, weight.scale)[: 2 if weight.scale is None else 3]


def _gemm(gk, data):
    def function(a, bias, *parts):
        return gk.gemm(a, gk.Sparse24(*parts), bias=bias, activation="relu")

    return Call(function, (data.normal((16, 256)), data.normal((64,)), *_parts(gk, data, BF16)))


def _gemm_into(gk, data):
    def function(a, kept, indices, out):
        return gk.gemm(a, gk.Sparse24(kept, indices), out=out)

    return Call(function, (data.normal((16, 256)), *_parts(gk, data, BF16), data.normal((16, 64))))


def _linear(gk, data):
    def function(x, *parts):
        return gk.linear(x, gk.Sparse24(*parts), gated=True)

    return Call(function, (data.normal((16, 256)), *_parts(gk, data, E4M3)))


def _dequantize(gk, data):
    return Call(lambda *parts: gk.dequantize(gk.Sparse24(*parts)), _parts(gk, data, E4M3))


CALLS = {"sparse gemm": _gemm, "sparse linear": _linear, "sparse dequantize": _dequantize}
WRITING_CALLS = {"sparse gemm into out": _gemm_into}
