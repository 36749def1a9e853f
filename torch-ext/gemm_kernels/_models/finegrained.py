"""The calls that transformers makes to `kernels-community/finegrained-fp8`, under their names."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._base import modes
from .._gemm.grouped import grouped_gemm
from .._gemm.linear import linear
from .._quantize.quantized import quantize_for
from .scales import BlockSize, has_scaled_halves, scale_for_each_row, stored_weight


def _require_checkpoint_form(A: object, B: object, Bs: object, block_size: object) -> None:
    for name, tensor in (("A", A), ("B", B), ("Bs", Bs)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} has type {type(tensor).__name__}, but must be a tensor")
    if block_size is not None and not (
        isinstance(block_size, (tuple, list))
        and len(block_size) == 2
        and all(isinstance(side, int) and side > 0 for side in block_size)
    ):
        raise ValueError(f"block_size is {block_size!r}, but must be None or two positive integers")


def matmul_2d(
    A: Tensor,
    B: Tensor,
    Bs: Tensor,
    block_size: BlockSize,
    output_dtype: torch.dtype | None = None,
    activation_scale: Tensor | None = None,
) -> Tensor:
    """`linear(A, (B, Bs), input_scale=activation_scale)`, in `output_dtype` or the type of `A`."""
    _require_checkpoint_form(A, B, Bs, block_size)
    weight = stored_weight(B, Bs, block_size)
    if output_dtype is None or output_dtype is A.dtype:
        return linear(A, weight, input_scale=activation_scale)
    modes.choose("output_dtype", output_dtype, modes.PLAIN_TYPES, TypeError)
    # Widening changes no quantised value, and the sums are rounded only once.
    return linear(A.float(), weight, input_scale=activation_scale).to(output_dtype)


def _stack(B: Tensor, Bs: Tensor, block_size: BlockSize) -> tuple[Tensor, Tensor]:
    modes.choose("the dtype of B", B.dtype, modes.FP8_TYPES, TypeError)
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
    _require_checkpoint_form(A, B, Bs, block_size)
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
    _require_checkpoint_form(A, B, Bs, block_size)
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


def block_diagonal(module: Any, x: Tensor, data: Tensor, scale: Tensor) -> Tensor:
    """Each slice of `x` `[..., groups, K]` meets its own rows of the weight."""
    groups, block_size = module.n_groups, module.block_size
    if x.dim() < 2 or x.shape[-2] != groups:
        raise ValueError(f"input has shape {list(x.shape)}, but must be [..., {groups}, K]")
    height = data.shape[0] // groups
    if scale.numel() == 1:
        scale = scale.reshape(1, 1).expand(groups, 1)
    elif block_size is not None and height % block_size[0]:
        scale = scale_for_each_row(scale, data.shape[0], block_size)
    data, scale = data.unflatten(0, (groups, -1)), scale.unflatten(0, (groups, -1))
    slices = x.movedim(-2, 0)
    if torch.is_grad_enabled() and x.requires_grad:  # the grouped product has no backward pass
        y = torch.stack([linear(slices[g], (data[g], scale[g])) for g in range(groups)], -2)
    else:
        rows = slices.flatten(0, -2)
        offsets = torch.arange(1, groups + 1, device=x.device) * (rows.shape[0] // groups)
        y = matmul_grouped(rows, data, scale, offsets, None, block_size)
        y = y.view(*slices.shape[:-1], height).movedim(0, -2)
    return y if module.bias is None else y + module.bias.view(groups, height).to(y.dtype)
