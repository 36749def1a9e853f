"""The names and arguments of DeepGEMM 1."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from .._quantize.operand import Operand
from ._arguments import FP8, operand
from ._dense import fp8_gemm_nt
from ._k_grouped import k_grouped_fp8_gemm_nt_contiguous
from ._m_grouped import m_grouped_fp8_gemm_nt_contiguous, m_grouped_fp8_gemm_nt_masked
from .utils.math import ceil_div


def gemm_fp8_fp8_bf16_nt(lhs: Operand, rhs: Operand, out: Tensor) -> None:
    fp8_gemm_nt(lhs, rhs, out)


def m_grouped_gemm_fp8_fp8_bf16_nt_contiguous(
    lhs: Operand, rhs: Operand, out: Tensor, m_indices: Tensor
) -> None:
    m_grouped_fp8_gemm_nt_contiguous(lhs, rhs, out, m_indices)


def m_grouped_gemm_fp8_fp8_bf16_nt_masked(
    lhs: Operand, rhs: Operand, out: Tensor, masked_m: Tensor, expected_m: int
) -> None:
    m_grouped_fp8_gemm_nt_masked(lhs, rhs, out, masked_m, expected_m)


def wgrad_gemm_fp8_fp8_fp32_nt(lhs: Operand, rhs: Operand, out: Tensor) -> None:
    """Adds the product to `out`. A scale is `[K blocks, rows]` or `[rows, K blocks]`."""

    def with_rows_first(name: str, given: Operand) -> Operand:
        data, scale = operand(name, given, FP8, 2)
        if scale is not None and scale.shape == (ceil_div(data.shape[1], 128), data.shape[0]):
            return data, scale.t()
        return data, scale

    fp8_gemm_nt(with_rows_first("lhs", lhs), with_rows_first("rhs", rhs), out, c=out)


def k_grouped_wgrad_gemm_fp8_fp8_fp32_nt(
    lhs: Operand, rhs: Operand, out: Tensor, batch_sizes: Sequence[int]
) -> None:
    """Adds each group's product to `out[g]`. Data is flat, and scales are `[K blocks, rows]`."""

    def with_rows_first(name: str, given: Operand) -> Operand:
        data, scale = operand(name, given, FP8, None)
        return data, None if scale is None else scale.t()

    left, right = with_rows_first("lhs", lhs), with_rows_first("rhs", rhs)
    k_grouped_fp8_gemm_nt_contiguous(left, right, out, batch_sizes, None, c=out)
