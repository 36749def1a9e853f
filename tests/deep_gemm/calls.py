"""One call of each of DeepGEMM's products, for any library that answers to its names.

The shapes are few, because the real library compiles for each.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from types import EllipsisType

import torch
from torch import Tensor

from ..support import reference
from ..support.calls import Call
from ..support.data import BF16, F32
from ..support.reference import E4M3

M, N, K = 200, 256, 384
COUNTS, KS = [130, 0, 7], [256, 0, 128]
LAYOUTS = ["nt", "nn", "tn", "tt"]


@dataclass
class Case:
    name: str
    before: tuple  # the arguments before `d`
    d: Tensor
    expected: Tensor
    after: tuple = ()
    options: dict = field(default_factory=dict)
    in_use: Tensor | EllipsisType = ...  # the rows of `d` that are defined
    adds_to_d: bool = False
    real_name: str | None = None  # where the release that we compare with lacks `name`

    def run(self, library, name=None):
        d = self.d.clone()
        options = self.options | ({"c": d} if self.adds_to_d else {})
        getattr(library, name or self.name)(*self.before, d, *self.after, **options)
        return d.cpu()[self.in_use]


def real(operand):
    return reference.real(operand).cpu()


def transposed(operand):
    return operand.mT if isinstance(operand, Tensor) else (operand[0].mT, operand[1].mT)


def operand_type(name):
    return E4M3 if "fp8" in name else BF16


def dense(data, name, accumulate=False):
    """On Hopper, DeepGEMM takes transposed FP8 operands only as views of row-major ones."""
    dtype = operand_type(name)
    a = data.operand((M, K), dtype=dtype)
    b = data.weight((N, K), (1, 128) if accumulate else (128, 128), dtype)
    d = data.normal((M, N), F32) if accumulate else data.nans((M, N), BF16)
    expected = real(a) @ real(b).T + (real(d) if accumulate else 0)
    a, b = transposed(a) if name[-2] == "t" else a, transposed(b) if name[-1] == "n" else b
    options = {"recipe": (1, 1, 128)} if accumulate and dtype == E4M3 else {}
    return Case(name, (a, b), d, expected, options=options, adds_to_d=accumulate)


def contiguous(data, name, psum=False):
    groups = torch.tensor([0] * 130 + [-1] * 126 + [2] * 7 + [-1] * 121, dtype=torch.int32)
    dtype, used = operand_type(name), groups >= 0
    a, b = data.operand((384, K), dtype=dtype), data.weight((3, N, K), dtype=dtype)
    expected = (real(a) @ real(b).mT)[groups[used].long(), used.nonzero()[:, 0]]
    layout = data.indices([130, 256, 263]) if psum else data.put(groups)
    options = {"use_psum_layout": True} if psum else {}
    operands = a, transposed(b) if "_nn_" in name else b
    return Case(name, operands, data.nans((384, N), BF16), expected, (layout,), options, used)


def masked(data, name):
    dtype, used = operand_type(name), torch.arange(256) < torch.tensor(COUNTS)[:, None]
    a, b = data.operand((3, 256, K), dtype=dtype), data.weight((3, N, K), dtype=dtype)
    d, expected = data.nans((3, 256, N), BF16), (real(a) @ real(b).mT)[used]
    case = Case(name, (a, b), d, expected, (data.indices(COUNTS), 50), in_use=used)
    case.real_name = "fp8_m_grouped_gemm_nt_masked" if dtype == E4M3 and "fp4" not in name else None
    return case


def one_after_another(operand):
    values, scale = operand
    return torch.cat([part.flatten() for part in values.view(torch.uint8).split(KS, 1)]).view(
        E4M3
    ), scale


def k_grouped(data, name):
    a, b = (data.operand((N, K), dtype=operand_type(name)) for _ in range(2))
    d = data.normal((3, N, N), F32, 10)
    parts = zip(real(a).split(KS, 1), real(b).split(KS, 1), strict=True)
    expected = torch.stack([left @ right.T for left, right in parts]) + real(d)
    operands = tuple(
        one_after_another(x) if "_nt" in name else data.put(transposed(x)) for x in (a, b)
    )
    return Case(name, operands, d, expected, (KS, data.indices(KS)), adds_to_d=True)


def einsum(data, name, expr):
    dtype = operand_type(name)
    shapes = {"bhr": (128, 2, K), "bhd": (128, 2, N), "hdr": (2, N, K), "bmk": (4, 128, 128)}
    first, second = expr.replace("bnk", "bmk").split("->")[0].split(",")
    a, b = data.operand(shapes[first], dtype=dtype), data.weight(shapes[second], dtype=dtype)
    expected = torch.einsum(expr, real(a), real(b))
    return Case(name, (expr, a, b), data.nans(expected.shape, BF16), expected)


def _each(build, names, label="", **options):
    return {
        f"{name} {label}".strip(): lambda data, name=name: build(data, name, **options)
        for name in names
    }


def _names(pattern, *choices):
    return [pattern.format(*parts) for parts in itertools.product(*choices)]


_TYPES = ["fp8", "fp8_fp4", "bf16"]
_CONTIGUOUS = _names("m_grouped_{}_gemm_{}_contiguous", _TYPES, ["nt", "nn"])
_MASKED = _names("m_grouped_{}_gemm_nt_masked", _TYPES)
_MASKED += _names("{}_m_grouped_gemm_nt_masked", ["fp8", "bf16"])

# What DeepGEMM runs on Hopper.
CASES: dict[str, Callable[..., Case]] = {
    **_each(dense, _names("{}_gemm_{}", [*_TYPES, "cublaslt"], LAYOUTS)),
    **_each(dense, ["fp8_gemm_nt", "bf16_gemm_nt", "cublaslt_gemm_nt"], "+ c", accumulate=True),
    **_each(contiguous, _CONTIGUOUS),
    **_each(contiguous, _CONTIGUOUS[2:], "psum", psum=True),
    **_each(masked, _MASKED),
    **_each(k_grouped, ["k_grouped_fp8_gemm_nt_contiguous", "k_grouped_bf16_gemm_tn_contiguous"]),
    **_each(einsum, ["einsum", "fp8_einsum"], "bhr", expr="bhr,hdr->bhd"),
    **_each(einsum, ["einsum"], "bhd", expr="bhd,hdr->bhr"),
    **_each(einsum, ["einsum"], "bmk", expr="bmk,bnk->mn"),
}
FURTHER_CASES: dict[str, Callable[..., Case]] = {
    **_each(k_grouped, ["k_grouped_fp8_gemm_tn_contiguous"]),
    **_each(einsum, ["fp8_einsum"], "bhd", expr="bhd,hdr->bhr"),
}


# For the promises: see support/calls.py.


def _in_runs(gk, data):
    def function(a, b, groups, out):
        gk.deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, b, out, groups)
        return out

    a, b = data.operand((9, 256)), data.weight((2, 128, 256))
    return Call(function, (a, b, data.indices([1] * 9), data.normal((9, 128))))


def _in_series(gk, data):
    def function(a, b, out):
        gk.deep_gemm.k_grouped_fp8_gemm_nt_contiguous(a, b, out, [128, 128], None, out)
        return out

    return Call(function, (data.operand((9, 256)), data.operand((8, 256)), data.normal((2, 9, 8))))


def _cast(gk, data):
    return lambda x: gk.deep_gemm.per_token_cast_to_fp8(x, False)[1]


WRITING_CALLS = {"runs into out": _in_runs, "series into out": _in_series}
FUNCTIONS_OF_X = {"deep_gemm's casts": _cast}
