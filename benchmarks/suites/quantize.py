"""The quantisers, plain and fused, against a copy, torch.compile and each other."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tests.support import reference
from tests.support.gates import GATES
from tests.support.reference import E4M3, Block, Scaled

from ..checks import require, sample
from ..operands import rotation_calls
from ..results import OURS, Row
from ..timing import Contender
from .base import Bench, Suite

_CALLS = 4  # one input is already over twice the size of L2
_FP8_TOLERANCE = 3e-2  # e4m3's rounding alone gives 2.6e-2
_GATES = [name for name in GATES if name != "not zero at zero"]


class Cast(NamedTuple):
    rows: int
    cols: int
    block: Block

    def __str__(self) -> str:
        return f"{self.rows}x{self.cols} block={self.block}"

    def shrunk(self) -> Cast:
        return Cast(130, 256, self.block)


def quantize(bench: Bench, case: Cast) -> Iterator[Row]:
    shape = (case.rows, case.cols)
    inputs = bench.copies(shape, torch.bfloat16)
    expected = reference.real(reference.quantize(inputs[0], block=case.block))

    def check(result: Scaled) -> float:
        return require(reference.relative_error(reference.real(result), expected), 0.0)

    def check_copy(result: Tensor) -> float:
        return require(reference.relative_error(result, inputs[0]), 0.0)

    contenders = {
        OURS: Contender(
            lambda i: bench.gk.quantize(inputs[i % len(inputs)], block=case.block), check
        ),
        "copy": Contender(lambda i: inputs[i % len(inputs)].clone(), check_copy),
    }
    moved = 3 * math.prod(shape) + 4 * math.prod(reference.scale_shape(shape, case.block))
    outcomes = bench.race(contenders, rotation_calls(len(inputs)))
    work = moved / (4 * math.prod(shape))
    yield Row(str(case), f"block={case.block}", case.rows, outcomes, ["copy"], work)


class Pass(NamedTuple):
    name: str
    block: int | None = 128
    rows: int = 8192
    cols: int = 7168

    def __str__(self) -> str:
        return f"{self.name} {self.rows}x{self.cols} block={self.block}"

    def shrunk(self) -> Pass:
        return self._replace(rows=4, cols=256)


class Work(NamedTuple):
    inputs: tuple[Tensor, ...]
    ours: Callable[..., Any]
    # Gives the values to quantise, in the given type, and any other results.
    formula: Callable[..., tuple[Tensor, ...]]
    bytes_per_element: int


def _norm(bench: Bench, case: Pass) -> Work:
    is_layer, adds = case.name.startswith("layer"), case.name.endswith("residual")
    inputs = bench.pooled([(case.rows, case.cols)] * (1 + adds), torch.bfloat16)
    terms = [bench.values([case.cols], torch.bfloat16) for _ in range(1 + is_layer)]
    function = bench.gk.quantize_layer_norm if is_layer else bench.gk.quantize_rms_norm

    def ours(x: Tensor, residual: Tensor | None = None) -> Any:
        result = function(x, *terms, residual=residual, eps=1e-5, block=(1, case.block))
        return result[0] if adds else result

    def formula(dtype: torch.dtype, x: Tensor, residual: Tensor | None = None) -> Any:
        total = x if residual is None else x + residual
        norm: Any = F.layer_norm if is_layer else F.rms_norm
        values = norm(total.to(dtype), [case.cols], *[term.to(dtype) for term in terms], eps=1e-5)
        return (values, total) if adds else (values,)

    return Work(tuple(inputs), ours, formula, 7 if adds else 3)


def _gated(bench: Bench, case: Pass) -> Work:
    fields, function = GATES[case.name]
    [both] = bench.pooled([(case.rows, 2 * case.cols)], torch.bfloat16)

    built_in = bench.gk.GatedActivation(**fields)

    def ours(both: Tensor, activation: Any = built_in) -> Any:
        return bench.gk.quantize_gated(
            *both.chunk(2, -1), activation=activation, block=(1, case.block)
        )

    def formula(dtype: torch.dtype, both: Tensor) -> tuple[Tensor]:
        return (function(*both.to(dtype).chunk(2, -1)),)

    return Work((both,), ours, formula, 5)


def _contender(work: Work, run: Callable[..., Any]) -> Contender:
    rows = sample(len(work.inputs[0]), 16)
    expected = work.formula(torch.float64, *[tensor[rows] for tensor in work.inputs])[0]

    def check(result: Scaled) -> float:
        data, scale = result[:2]
        picked = reference.real((data.view(torch.uint8)[rows].view(E4M3), scale[rows]))
        scale.fill_(torch.nan)  # or the next contender could inherit the memory, and the answer
        return require(reference.relative_error(picked, expected), _FP8_TOLERANCE)

    return Contender(lambda call: run(*work.inputs), check)


def _work(bench: Bench, case: Pass) -> Work:
    return _gated(bench, case) if case.name in GATES else _norm(bench, case)


def against_a_copy(bench: Bench, case: Pass) -> Iterator[Row]:
    work = _work(bench, case)
    source = work.inputs[0]

    def check_copy(result: Tensor) -> float:
        return require(float(not torch.equal(result, source)), 0.0)

    contenders = {
        OURS: _contender(work, work.ours),
        "copy": Contender(lambda call: source.clone(), check_copy),
    }
    moved = case.rows * (
        case.cols * work.bytes_per_element + 4 * case.cols // (case.block or case.cols)
    )
    outcomes = bench.race(contenders, _CALLS)
    yield Row(
        str(case), f"block={case.block}", case.rows, outcomes, ["copy"], moved / (2 * source.nbytes)
    )


def against_the_compiler(bench: Bench, case: Pass) -> Iterator[Row]:
    work = _work(bench, case)

    def in_torch(*inputs: Tensor) -> tuple[Tensor, ...]:
        values, *others = work.formula(torch.float32, *inputs)
        blocks = values.unflatten(-1, (-1, case.block or case.cols))
        scale = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448
        return (blocks * (1 / scale)).to(E4M3).flatten(-2), scale.squeeze(-1), *others

    torch.compiler.reset()
    compiled = in_torch if bench.smoke else torch.compile(in_torch, fullgraph=True, dynamic=False)
    contenders = {OURS: _contender(work, work.ours), "torch.compile": _contender(work, compiled)}
    outcomes = bench.race(contenders, _CALLS)
    yield Row(str(case), f"block={case.block}", case.rows, outcomes, ["torch.compile"])


def against_the_built_in(bench: Bench, case: Pass) -> Iterator[Row]:
    work = _gated(bench, case)
    contenders = {
        OURS: _contender(work, functools.partial(work.ours, activation=GATES[case.name][1])),
        "built-in": _contender(work, work.ours),
    }
    outcomes = bench.race(contenders, _CALLS)
    yield Row(str(case), f"block={case.block}", case.rows, outcomes, ["built-in"])


_NORMS = ["rms", "rms+residual", "layer", "layer+residual"]
_PASSES = [Pass(name) for name in _NORMS + _GATES]
_PER_ROW = [Pass(name, None) for name in ("rms", "layer+residual", "silu")]

SUITES: dict[str, Suite[Any]] = {
    "quantize": Suite(
        "`quantize` from bf16. Its speed is its share of a device copy's bandwidth.",
        [Cast(8192, 7168, block) for block in ((1, 128), (128, 128), (1, None), (None, None))],
        quantize,
    ),
    "fused": Suite(
        "Norm and gated quantisers from bf16. Their speed is their share of a copy's bandwidth.",
        _PASSES + _PER_ROW,
        against_a_copy,
    ),
    "fused-compile": Suite(
        "The same quantisers, against `torch.compile` of their formulas.",
        _PASSES,
        against_the_compiler,
    ),
    "custom": Suite(
        "`quantize_gated` with the activation as a Python function, against the built-in one.",
        [Pass("silu"), Pass("gpt-oss"), Pass("silu", None)],
        against_the_built_in,
    ),
}
