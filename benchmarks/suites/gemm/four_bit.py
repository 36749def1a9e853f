"""Products of 16-bit floats with 4-bit weights."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tests.support import reference
from tests.support.reference import E4M3

from ... import shapes
from ...checks import dense_check
from ...operands import rotation_calls
from ...peers_humming import REQUANTISED_TOLERANCE, humming_layers
from ...results import OURS, Row
from ...shapes import Dense
from ...timing import Contender, Run, in_turn
from ..base import Bench, Suite

_GROUP = 128


class _Kind(NamedTuple):
    format: str
    scale_type: torch.dtype | None = None  # if it is not the quantiser's
    column_major: bool = False  # as the importers arrange scales and zero points
    token_type: torch.dtype = torch.bfloat16


_KINDS = {
    "int4": _Kind("int4", torch.bfloat16),
    "MXFP4": _Kind("mxfp4"),
    "GPTQ or AWQ beside fp16": _Kind("uint4", torch.float16, True, torch.float16),
    "GPTQ or AWQ beside bf16": _Kind("uint4", torch.float16, True),
    "NF4": _Kind("nf4", column_major=True),
    "NVFP4": _Kind("nvfp4"),
    "int4 from the quantiser": _Kind("int4"),
}
_MAIN_KINDS = ["int4", "MXFP4"]
_LAYERS = [*shapes.FORMAT_LAYERS, (4096, 4096), (24576, 4096), (2560, 9728)]
# Wide enough for torch, which may add up the parts of a split K in bf16.
_TORCH_TOLERANCE = 5e-3
_FEW_ROWS = 16
_EVERY_POWER = [2**power for power in range(13)]
# With few rows, weights give way to their scales in L2. It takes this many times the copies to
# keep the scales out too.
_FOR_COLD_SCALES = 12


def _band(rows: int) -> str:
    for first, last in ((1, 16), (17, 64), (65, 256)):
        if rows <= last:
            return f"{first} to {last} rows"
    return "above 256 rows"


def _torch_int4(bench: Bench, x: Tensor, weight: Any) -> Run:
    """It takes codes with 8 added, the even one in the high nibble, and an offset per group."""
    codes = (bench.gk.unpack(weight) + 8).view(torch.uint8)
    stored = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    terms = torch.stack([weight.scale.t(), torch.zeros_like(weight.scale.t())], -1).contiguous()
    copies = [(copy, terms.clone()) for copy in bench.cold_copies(stored)]
    return in_turn(copies, lambda copy: torch._weight_int4pack_mm(x, copy[0], _GROUP, copy[1]))


class _Weight(NamedTuple):
    packed: Any
    exact: Tensor  # as products use it
    plain: Tensor
    humming: Callable[[Tensor, int], Run]


@functools.lru_cache(len(_KINDS))
def _weight(bench: Bench, n: int, k: int, kind: _Kind) -> _Weight:
    gk, dtype = bench.gk, kind.token_type
    packed = gk.quantize_packed(bench.values((n, k), dtype) / k**0.5, kind.format)
    packed = replace(packed, scale=packed.scale.to(kind.scale_type or packed.scale.dtype))
    plain = gk.dequantize(packed, dtype)
    exact = plain if packed.global_scale is None else gk.dequantize(packed, torch.float32)
    return _Weight(packed, exact, plain, humming_layers(plain, kind.format))


def _copies(bench: Bench, weight: Any, kind: _Kind, rows: int) -> list[Any]:
    """Cold ones, scales included."""

    def copy_of(terms: Tensor) -> Tensor:
        return terms.mT.contiguous().mT if kind.column_major else terms.clone()

    points = weight.zero_point
    return [
        replace(
            weight,
            data=data,
            scale=copy_of(weight.scale),
            zero_point=None if points is None else copy_of(points),
        )
        for data in bench.cold_copies(weight.data, _FOR_COLD_SCALES if rows <= _FEW_ROWS else 1)
    ]


def four_bit(
    bench: Bench,
    shape: Dense,
    kinds: Sequence[str],
    peer: str = "16 bits",
    kernels: str | None = None,
) -> Iterator[Row]:
    m, n, k = shape
    for kind in kinds:
        weight = _weight(bench, n, k, _KINDS[kind])
        packed = _copies(bench, weight.packed, _KINDS[kind], m)
        x = bench.values((m, k), weight.plain.dtype)
        check = dense_check(x, weight.exact)
        wide_check = replace(check, tolerance=_TORCH_TOLERANCE)
        contenders = {OURS: Contender(in_turn(packed, partial(bench.gk.linear, x)), check)}
        if peer == "Humming":
            run = weight.humming(x, len(packed))
            contenders[peer] = Contender(run, replace(check, tolerance=REQUANTISED_TOLERANCE))
        else:
            run = in_turn(bench.cold_copies(weight.plain), partial(F.linear, x))
            contenders[peer] = Contender(run, wide_check)
        if x.is_cuda and m in (1, _FEW_ROWS) and kind == "int4" and peer != "Humming":
            contenders["torch int4"] = Contender(_torch_int4(bench, x, packed[0]), wide_check)
        with bench.gk._tuning.forced(kernels):
            outcomes = bench.race(contenders, rotation_calls(len(packed)))
        yield Row(f"{shape} {kind}", _band(m), m, outcomes, [peer])


def in_fp8(bench: Bench, shape: Dense) -> Iterator[Row]:
    m, n, k = shape
    for kind in _MAIN_KINDS:
        weight, x = _weight(bench, n, k, _KINDS[kind]), bench.values((m, k), torch.bfloat16)
        packed = _copies(bench, weight.packed, _KINDS[kind], m)
        unrounded = bench.gk.dequantize(weight.packed, torch.float32)
        contenders = {
            OURS: Contender(
                in_turn(packed, partial(bench.gk.linear, x, compute_dtype=E4M3)),
                dense_check(reference.quantize(x, E4M3, (1, None)), unrounded),
            ),
            "16 bits": Contender(
                in_turn(bench.cold_copies(weight.plain), partial(F.linear, x)),
                dense_check(x, weight.plain, _TORCH_TOLERANCE),
            ),
        }
        outcomes = bench.race(contenders, rotation_calls(len(packed)))
        yield Row(f"{shape} {kind}", _band(m), m, outcomes, ["16 bits"])


def input_gradient(bench: Bench, shape: Dense) -> Iterator[Row]:
    m, n, k = shape
    for kind in ("int4", "NF4"):
        weight, gradient = _weight(bench, n, k, _KINDS[kind]), bench.values((m, n), torch.bfloat16)
        turned = [each.t() for each in _copies(bench, weight.packed, _KINDS[kind], m)]
        check = dense_check(gradient, weight.plain.t())
        contenders = {
            OURS: Contender(in_turn(turned, partial(bench.gk.gemm, gradient)), check),
            "16 bits": Contender(
                in_turn(bench.cold_copies(weight.plain), gradient.matmul),
                replace(check, tolerance=_TORCH_TOLERANCE),
            ),
        }
        outcomes = bench.race(contenders, rotation_calls(len(turned)))
        yield Row(f"{shape} {kind}", _band(m), m, outcomes, ["16 bits"])


SUITES = {
    "four_bit": Suite(
        "`linear` on int4 weights with a bf16 scale for each 128, and on MXFP4, against bf16 "
        "weights in torch. `torch._weight_int4pack_mm` gives context for few rows.",
        shapes.dense_shapes(_EVERY_POWER, _LAYERS),
        partial(four_bit, kinds=_MAIN_KINDS),
    ),
    "four_bit-humming": Suite(
        "The same against Humming.",
        shapes.dense_shapes(_EVERY_POWER, _LAYERS),
        partial(four_bit, kinds=_MAIN_KINDS, peer="Humming"),
    ),
    "four_bit-formats": Suite(
        "`linear` on the other kinds of 4-bit weights, against 16-bit weights in torch.",
        shapes.dense_shapes((1, 16, 32, 64, 128, 256, 1024, 4096), _LAYERS),
        partial(four_bit, kinds=[kind for kind in _KINDS if kind not in _MAIN_KINDS]),
    ),
    "four_bit-fp8": Suite(
        "`linear` on 4-bit weights with `compute_dtype`, its cast included, against bf16 in torch.",
        shapes.dense_shapes([64, *_EVERY_POWER[8:]], _LAYERS),
        in_fp8,
    ),
    "four_bit-gradient": Suite(
        "The product that gives the gradient of a 4-bit layer's input, against bf16 in torch.",
        shapes.dense_shapes((512, 4096), shapes.FORMAT_LAYERS),
        input_gradient,
    ),
    "four_bit-portable": Suite(
        "`linear` on 4-bit weights on the portable kernels, against bf16 in torch.",
        shapes.dense_shapes((64, 512, 4096), _LAYERS),
        partial(four_bit, kinds=_MAIN_KINDS, kernels="portable"),
    ),
}
