"""The names of DeepGEMM's Triton kernels for the A100. All take bf16."""

from __future__ import annotations

import torch
from torch import Tensor

from ._arguments import BF16, operand, product, tensor
from ._k_spans import gathered, multiply_gathered, sources
from ._m_grouped import m_grouped_bf16_gemm_nt_contiguous, run_groups
from ._spans import Spans, indices, take_rows

__all__ = [
    "a_fused_k_grouped_bf16_gemm_tn_contiguous_tl",
    "a_fused_m_grouped_bf16_gemm_nn_contiguous_tl",
    "a_fused_m_grouped_bf16_gemm_nt_contiguous_tl",
    "b_fused_k_grouped_bf16_gemm_tn_contiguous_tl",
    "m_grouped_bf16_gemm_nn_contiguous_tl",
    "m_grouped_bf16_gemm_nt_contiguous_tl",
]

Handle = tuple[Tensor, Tensor, Tensor]


def m_grouped_bf16_gemm_nt_contiguous_tl(
    a: Tensor, b: Tensor, d: Tensor, m_indices: Tensor
) -> None:
    """Like `m_grouped_bf16_gemm_nt_contiguous`, but a run without a group becomes zeros."""
    m_grouped_bf16_gemm_nt_contiguous(a, b, d, m_indices)
    with torch.no_grad():
        d.masked_fill_((run_groups(m_indices, b.shape[0]) == b.shape[0])[:, None], 0)


def m_grouped_bf16_gemm_nn_contiguous_tl(
    a: Tensor, b: Tensor, d: Tensor, m_indices: Tensor
) -> None:
    m_grouped_bf16_gemm_nt_contiguous_tl(a, tensor("b", b, 3).mT, d, m_indices)


@product
def a_fused_m_grouped_bf16_gemm_nt_contiguous_tl(
    a: Tensor, b: Tensor, d: Tensor, mappings: tuple[Tensor, Tensor]
) -> None:
    """`mappings` gives each row of `d` its group, and its row of `a`, or -1 for zeros."""
    m_indices, m_row_indices = mappings
    a = operand("a", a, BF16, 2)[0]
    rows = indices("m_row_indices", m_row_indices, tensor("d", d, 2).shape[0], a)
    m_grouped_bf16_gemm_nt_contiguous_tl(take_rows(a, rows), b, d, m_indices)


def a_fused_m_grouped_bf16_gemm_nn_contiguous_tl(
    a: Tensor, b: Tensor, d: Tensor, mappings: tuple[Tensor, Tensor]
) -> None:
    a_fused_m_grouped_bf16_gemm_nt_contiguous_tl(a, tensor("b", b, 3).mT, d, mappings)


def _k_grouped(
    a: Tensor, b: Tensor, d: Tensor, handle: Handle, acc: bool, looks_up_a: bool
) -> None:
    a, b = operand("a", a, BF16, 2)[0], operand("b", b, BF16, 2)[0]
    k_indices, k_start, k_end = handle
    groups, length = tensor("d", d, 3).shape[0], (b if looks_up_a else a).shape[0]
    k_indices = indices("k_indices", k_indices, length, a)
    starts = indices("k_start", k_start, groups, a).clamp(0, length)
    ends = indices("k_end", k_end, groups, a).clamp(0, length)
    if groups == 0:
        return
    spans = Spans(starts, (ends - starts).clamp(min=0))
    direct = sources(spans, length)
    looked_up = take_rows(k_indices[:, None], direct, filler=-1)[:, 0]
    a_rows, b_rows = (looked_up, direct) if looks_up_a else (direct, looked_up)
    left, right = (gathered(a, a_rows), None), (gathered(b, b_rows), None)
    multiply_gathered(left, right, d, spans, d if acc else None)


@product
def a_fused_k_grouped_bf16_gemm_tn_contiguous_tl(
    a: Tensor, b: Tensor, d: Tensor, handle: Handle, acc: bool
) -> None:
    """`d[g] = a[k_indices[ks]].T @ b[ks]`, added to `d[g]` with `acc`.

    `handle` is `(k_indices, k_start, k_end)`, and `ks` runs from `k_start[g]` up to `k_end[g]`.
    These ranges do not overlap. An index of -1 stands for zeros.
    """
    _k_grouped(a, b, d, handle, acc, looks_up_a=True)


@product
def b_fused_k_grouped_bf16_gemm_tn_contiguous_tl(
    a: Tensor, b: Tensor, d: Tensor, handle: Handle, acc: bool
) -> None:
    """Likewise, with `d[g] = a[ks].T @ b[k_indices[ks]]`."""
    _k_grouped(a, b, d, handle, acc, looks_up_a=False)
