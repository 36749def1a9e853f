"""Hyper-connections: `mhc_pre` and `mhc_post` around a layer that does nothing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tests.mhc import reference
from tests.support.reference import relative_error

from ..checks import require, sample
from ..operands import rotation_calls
from ..results import OURS, Row
from ..timing import Contender, in_turn
from .base import Bench, Suite

_TOLERANCE = 4e-3  # the layer's input and the next streams are each rounded to bf16
_WIDTHS = (4096, 7168)
_LARGE_CALLS = 4  # the streams are already over twice the size of L2
# In rows of D elements for each token: `mhc_pre` reads 4 and writes 1, `mhc_post` 5 and 4.
_ROWS_MOVED, _ROWS_COPIED = 14, 8


class Streams(NamedTuple):
    tokens: int
    cols: int

    def __str__(self) -> str:
        return f"tokens={self.tokens} D={self.cols}"

    def shrunk(self) -> Streams:
        return Streams(3, 64)


def _ours(gk: Any, streams: Tensor, *weights: Tensor) -> Tensor:
    post, comb, x = gk.mhc_pre(streams, *weights)
    mixed: Tensor = gk.mhc_post(x, streams, post, comb)
    return mixed


def _in_torch(streams: Tensor, *weights: Tensor) -> Tensor:
    wide = streams.to(weights[0].dtype)
    post, comb, x = reference.mhc_pre(wide, *weights)
    return reference.mhc_post(x.to(streams.dtype), wide, post, comb).to(streams.dtype)


def _weights(bench: Bench, cols: int, cold: bool) -> list[tuple[Tensor, ...]]:
    fn = bench.values((24, 4 * cols), torch.float32) / (4 * cols) ** 0.5
    others = bench.values([3], torch.float32), bench.values([24], torch.float32)
    return [(copy, *others) for copy in (bench.cold_copies(fn) if cold else [fn])]


def _contender(
    step: Callable[..., Tensor], streams: Tensor, weights: Sequence[tuple[Tensor, ...]]
) -> Contender:
    tokens = sample(len(streams), 16)
    expected = _in_torch(streams[tokens].double(), *(weight.double() for weight in weights[0]))

    def check(result: Tensor) -> float:
        error = relative_error(result[tokens], expected)
        result.fill_(torch.nan)  # or the next contender could inherit the memory, and the answer
        return require(error, _TOLERANCE)

    return Contender(in_turn(weights, lambda own: step(streams, *own)), check)


def against_a_copy(bench: Bench, case: Streams) -> Iterator[Row]:
    streams = bench.values((case.tokens, 4, case.cols), torch.bfloat16)
    weights = _weights(bench, case.cols, cold=False)

    def check_copy(result: Tensor) -> float:
        return require(float(not torch.equal(result, streams)), 0.0)

    contenders = {
        OURS: _contender(functools.partial(_ours, bench.gk), streams, weights),
        "copy": Contender(lambda call: streams.clone(), check_copy),
    }
    outcomes = bench.race(contenders, _LARGE_CALLS)
    yield Row(
        str(case), f"D={case.cols}", case.tokens, outcomes, ["copy"], _ROWS_MOVED / _ROWS_COPIED
    )


def against_the_compiler(bench: Bench, case: Streams) -> Iterator[Row]:
    streams = bench.values((case.tokens, 4, case.cols), torch.bfloat16)
    weights = _weights(bench, case.cols, cold=True)
    torch.compiler.reset()
    compiled = _in_torch if bench.smoke else torch.compile(_in_torch, fullgraph=True, dynamic=False)
    contenders = {
        OURS: _contender(functools.partial(_ours, bench.gk), streams, weights),
        "torch.compile": _contender(compiled, streams, weights),
    }
    outcomes = bench.race(contenders, rotation_calls(len(weights)))
    yield Row(str(case), f"D={case.cols}", case.tokens, outcomes, ["torch.compile"])


SUITES: dict[str, Suite[Any]] = {
    "mhc": Suite(
        "`mhc_pre` and then `mhc_post` on bf16 streams with fp32 weights, as a share of the speed "
        "of a plain copy. The bytes counted are each call's streams, input and result, once.",
        [Streams(4096, cols) for cols in _WIDTHS],
        against_a_copy,
    ),
    "mhc-decode": Suite(
        "The same pair on few tokens, against `torch.compile` of its formulas. `fn` comes from "
        "memory and the streams may stay in L2, as in a model.",
        [Streams(tokens, cols) for cols in _WIDTHS for tokens in (1, 4, 16)],
        against_the_compiler,
    ),
}
