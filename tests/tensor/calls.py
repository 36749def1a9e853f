"""What the promises run of this family: see support/calls.py."""

import torch

from ..support.calls import Call
from ..support.data import F32


def _add(gk, data):
    return Call(
        lambda a, b: gk.tensor.add(gk.tensor.silu(a), b, alpha=0.5),
        (data.normal((9, 130)), data.normal([130])),
    )


def _sum(gk, data):
    return Call(lambda x: gk.tensor.sum(x, -1), (data.normal((2, 40_000), F32),))


def _scans(gk, data):
    def function(x):
        return gk.tensor.cummax(x, 0)[1], gk.tensor.cumsum(x, -1)

    return Call(function, (data.normal((9, 130)),))


def _softmax(gk, data):
    return Call(lambda x: gk.tensor.softmax(x, -1), (data.normal((9, 130)),))


def _group_norm(gk, data):
    inputs = data.normal((3, 6, 20)), data.normal([6]), data.normal([6])
    return Call(lambda x, weight, bias: gk.tensor.group_norm(x, 2, weight, bias), inputs)


def _batch_norm(gk, data):
    inputs = data.normal((3, 6, 20)), data.normal([6], F32), data.put(0.5 + torch.rand(6))
    return Call(gk.tensor.batch_norm, inputs)


def _indexing(gk, data):
    def function(x, index):
        return gk.tensor.index_copy(x, 0, index, gk.tensor.index_select(x, 0, index))

    return Call(function, (data.normal((9, 130)), data.put(torch.randint(9, [5]))))


def _into(gk, data):
    inputs = data.normal((9, 130)), data.normal((9, 130))
    return Call(lambda x, out: gk.tensor.mul(x, 3, out=out), inputs)


CALLS = {
    "tensor add": _add,
    "tensor sum": _sum,
    "tensor scans": _scans,
    "tensor softmax": _softmax,
    "tensor group norm": _group_norm,
    "tensor batch norm": _batch_norm,
    "tensor indexing": _indexing,
}
DIFFERENTIABLE = ["tensor softmax", "tensor group norm", "tensor batch norm"]
WRITING_CALLS = {"tensor into": _into}
INNER_OPS = [
    "softmax_backward",
    "softmax_backward_out",
    "normalize_backward",
    "normalize_backward_out",
]
_FUNCTIONAL = [
    "convolve",
    "pool",
    "cholesky",
    "lu_factor",
    "geqrf",
    "apply_factors",
    "svd",
    "eigh",
    "fft",
]
CUDA_ONLY_OPS = [*_FUNCTIONAL, *[f"{name}_out" for name in _FUNCTIONAL], "draw_out"]
