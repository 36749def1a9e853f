"""The calls that transformers makes to `kernels-community/finegrained-fp8`, under their names."""

from __future__ import annotations

import torch
from torch import Tensor

from . import _modes
from ._checkpoints import BlockSize, has_scaled_halves, scale_for_each_row, stored_weight
from ._dense import linear
from ._grouped import grouped_gemm
from ._quantized import quantize_for


def matmul_2d(
    A: Tensor,
    B: Tensor,
    Bs: Tensor,
    block_size: BlockSize,
    output_dtype: torch.dtype | None = None,
    activation_scale: Tensor | None = None,
) -> Tensor:
    """`linear(A, (B, Bs), input_scale=activation_scale)`, in `output_dtype` or the type of `A`."""
    weight = stored_weight(B, Bs, block_size)
    if output_dtype is None or output_dtype is A.dtype:
        return linear(A, weight, input_scale=activation_scale)
    _modes.choose("output_dtype", output_dtype, _modes.PLAIN_TYPES, TypeError)
    # Widening changes no quantised value, and the sums are rounded only once.
    return linear(A.float(), weight, input_scale=activation_scale).to(output_dtype)


def _stack(B: Tensor, Bs: Tensor, block_size: BlockSize) -> tuple[Tensor, Tensor]:
    _modes.choose("the dtype of B", B.dtype, _modes.FP8_TYPES, TypeError)
    if B.dim() != 3:
        raise ValueError(f"B has shape {list(B.shape)}, but must be [E, N, K]")
    data, scale = stored_weight(B, Bs, block_size)
    if scale.dim() < 2:
        return data, scale.reshape(-1, 1, 1)
    if has_scaled_halves(data, scale, block_size):
        halves = scale_for_each_row(scale.unflatten(1, (2, -1)), B.shape[1] // 2, block_size)
        return data, halves.flatten(1, 2)
    return data, scale


def matmul_grouped(
    A: Tensor,
    B: Tensor,
    Bs: Tensor,
    offsets: Tensor,
    tokens_per_expert: Tensor | None,
    block_size: BlockSize,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """Quantises `A` `[S, K]`, whose rows are sorted by expert, and calls `grouped_gemm`.

    `offsets` holds the row at which each expert ends, so `tokens_per_expert` is not read.
    """
    stack = _stack(B, Bs, block_size)
    rows = quantize_for(A, *stack)
    return grouped_gemm(rows, stack, offsets, out_dtype=output_dtype or A.dtype)


def matmul_batched(
    A: Tensor,
    B: Tensor,
    Bs: Tensor,
    expert_ids: Tensor,
    block_size: BlockSize,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """Multiplies row `s` of `A` by `B[expert_ids[s]].T`. An id outside `[0, E)` gives zeros."""
    if expert_ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"expert_ids has dtype {expert_ids.dtype}, but must be int32 or int64")
    if A.dim() != 2 or expert_ids.shape != A.shape[:1]:
        raise ValueError(
            f"A has shape {list(A.shape)} and expert_ids has {list(expert_ids.shape)}, "
            "but they must be [S, K] and [S]"
        )
    experts = B.shape[0]
    ids, order = expert_ids.masked_fill(expert_ids < 0, experts).sort()
    every_id = torch.arange(experts, dtype=ids.dtype, device=ids.device)
    offsets = torch.searchsorted(ids, every_id, right=True, out_int32=True)
    rows = matmul_grouped(A[order], B, Bs, offsets, None, block_size, output_dtype)
    return torch.empty_like(rows).scatter_(0, order[:, None].expand_as(rows), rows)
