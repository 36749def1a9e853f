"""The product that sums over each group's tokens, as weight gradients do."""

from __future__ import annotations

import torch
from torch import Tensor

from .._base import modes
from .._base.calls import call
from .._quantize.operand import Operand, split
from .._quantize.transposed import BLOCK
from .products import K_GROUPED_GEMM


def padded_transposes(a: Tensor, b: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`a.T`, `b.T` and the block ends, laid out as by `quantize_transposed`, but not cast."""
    rows, groups = a.shape[0], offsets.shape[0]
    bounds = torch.cat([offsets.new_zeros(1), offsets])
    padding = torch.cat([offsets.new_zeros(1), (-bounds.diff() % BLOCK).cumsum(0)])
    row = torch.arange(rows, dtype=offsets.dtype, device=a.device)
    places = row + padding[torch.searchsorted(offsets, row, right=True)]

    def padded(x: Tensor) -> Tensor:
        zeros = x.new_zeros((BLOCK * (rows // BLOCK + groups + 1), x.shape[1]))
        return zeros.index_put_((places,), x).t()

    return padded(a), padded(b), (offsets + padding[1:]) // BLOCK


def k_grouped_gemm(
    a: Operand, b: Operand, block_ends: Tensor, out_dtype: torch.dtype, c: Tensor | None = None
) -> Tensor:
    """`a[:, K_g] @ b[:, K_g].T + c[g]` for each group `g`, whose blocks end at `block_ends[g]`."""
    mode = modes.product_mode(None, out_dtype, False)
    result: Tensor = call(K_GROUPED_GEMM, (*split("a", a), *split("b", b), mode, block_ends, c))
    return result
