"""The tensor toolkit, against torch and against a plain copy or read."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..peers_read import plain_read, share_of_read
from ..results import OURS, Row
from ..timing import DENSE_CALLS, Contender
from .base import Bench, Suite

_TYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
_SIZES = {"4 kB": 2**12, "1 MB": 2**20, "256 MB": 2**28}
_LARGE = 2**26  # bytes, which no L2 holds
_TOLERANCE = 1e-2
_COPY = "plain copy"


class Inputs(NamedTuple):
    x: Tensor
    y: Tensor
    transposed: Tensor
    row: Tensor
    images: Tensor  # x again, as [N, 16, rest]
    channels: Tensor


class Work(NamedTuple):
    kind: str
    passes: int  # how often x's bytes are read or written, at least
    run: Callable[[Any, Inputs], Tensor]  # gets gk.tensor, or torch


def _functional(module: Any) -> Any:
    return F if module is torch else module


def _layer_norm(module: Any, t: Inputs) -> Any:
    return _functional(module).layer_norm(t.x, t.row.shape, t.row, t.row)


def _with_backward(forward: Callable[[Any, Inputs], Tensor]) -> Callable[[Any, Inputs], Tensor]:
    def run(module: Any, t: Inputs) -> Tensor:
        x = t.x.detach().requires_grad_()
        with torch.enable_grad():
            return torch.autograd.grad(forward(module, t._replace(x=x)), x, t.y)[0]

    return run


_WORK = {
    "exp": Work("elementwise", 2, lambda m, t: m.exp(t.x)),
    "silu": Work("elementwise", 2, lambda m, t: _functional(m).silu(t.x)),
    "add": Work("elementwise", 3, lambda m, t: m.add(t.x, t.y)),
    "add a row": Work("elementwise", 2, lambda m, t: m.add(t.x, t.row)),
    "add transposed": Work("elementwise", 3, lambda m, t: m.add(t.x, t.transposed)),
    "sum of all": Work("reductions", 1, lambda m, t: m.sum(t.x)),
    "sum of rows": Work("reductions", 1, lambda m, t: m.sum(t.x, 1)),
    "sum of columns": Work("reductions", 1, lambda m, t: m.sum(t.x, 0)),
    "argmax of rows": Work("reductions", 1, lambda m, t: m.argmax(t.x, 1)),
    "var of rows": Work("reductions", 1, lambda m, t: m.var(t.x, 1)),
    "logcumsumexp": Work("scans", 2, lambda m, t: m.logcumsumexp(t.x, 1)),
    "softmax": Work("softmax", 2, lambda m, t: m.softmax(t.x, 1)),
    "softmax transposed": Work("softmax", 2, lambda m, t: m.softmax(t.transposed, 1)),
    "softmax and backward": Work("softmax", 5, _with_backward(lambda m, t: m.softmax(t.x, 1))),
    "layer_norm": Work("norms", 2, _layer_norm),
    "layer_norm and backward": Work("norms", 5, _with_backward(_layer_norm)),
    "group_norm": Work(
        "norms", 2, lambda m, t: _functional(m).group_norm(t.images, 8, t.channels, t.channels)
    ),
    "batch_norm": Work(
        "norms", 2, lambda m, t: _functional(m).batch_norm(t.images, None, None, training=True)
    ),
}


class Case(NamedTuple):
    work: str
    dtype: str
    size: str

    def __str__(self) -> str:
        return f"{self.work} {self.dtype} {self.size}"

    def shrunk(self) -> Case:
        return self._replace(size="4 kB")


def _inputs(bench: Bench, case: Case) -> Inputs:
    dtype = _TYPES[case.dtype]
    count = _SIZES[case.size] // dtype.itemsize
    columns = min(4096, count // 4)
    rows = count // columns
    x, y = bench.values((rows, columns), dtype), bench.values((rows, columns), dtype)
    row, channels = bench.values((columns,), dtype), bench.values((16,), dtype)
    return Inputs(x, y, y.view(columns, rows).T, row, x.view(min(rows, 32), 16, -1), channels)


def _check_against(expected: Tensor) -> Callable[[Tensor], float]:
    def check(result: Tensor) -> float:
        error = float((result.double() - expected).norm() / expected.norm())
        if not error <= _TOLERANCE:
            raise AssertionError(f"wrong result: the relative error is {error:.1e}")
        return error

    return check


def toolkit(bench: Bench, case: Case) -> Iterator[Row]:
    work, inputs = _WORK[case.work], _inputs(bench, case)
    check = _check_against(work.run(torch, Inputs(*[t.double() for t in inputs])).double())
    contenders = {
        OURS: Contender(lambda call: work.run(bench.gk.tensor, inputs), check),
        "torch": Contender(lambda call: work.run(torch, inputs)),
    }
    is_large = _SIZES[case.size] >= _LARGE
    if is_large:
        copy = {_COPY: Contender(lambda call: inputs.x.clone())}
        contenders |= plain_read(inputs.x) if work.passes == 1 else copy
    outcomes = bench.race(contenders, DENSE_CALLS)
    row = Row(str(case), work.kind, _SIZES[case.size], outcomes, ["torch"])
    row.facts |= share_of_read(row)
    ours, copied = row.times()[OURS], row.times().get(_COPY)
    if ours and copied:
        row.facts["Share of a plain copy"] = copied * work.passes / 2 / ours
    yield row


SUITES: dict[str, Suite[Any]] = {
    "tensor": Suite(
        "`gk.tensor` against torch's function of the same name, on rows of up to 4,096. The size "
        "is that of one operand; the two smaller ones stay in L2. A share compares the bytes that "
        "the work must move each second with those of a plain copy or read.",
        [Case(work, dtype, size) for work in _WORK for dtype in _TYPES for size in _SIZES],
        toolkit,
    ),
}
