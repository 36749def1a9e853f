"""The product in front of a hyper-connection's norm."""

from __future__ import annotations

import torch
from torch import Tensor

from .._base.modes import require_count
from .._gemm.dense import gemm
from .._quantize.packed import require_tensor
from ._arguments import BF16, PLAIN, product, tensor

_DROPPED_BITS = 13  # of fp32's mantissa, by TF32


def _rounded_to_tf32(x: Tensor) -> Tensor:
    """To nearest even."""
    bits = x.view(torch.int32)
    half = (1 << _DROPPED_BITS - 1) - 1 + (bits >> _DROPPED_BITS & 1)
    rounded = (bits + half & -(1 << _DROPPED_BITS)).view(torch.float32)
    return torch.where(x.isnan(), x, rounded)


@product
def tf32_hc_prenorm_gemm(
    a: Tensor, b: Tensor, d: Tensor, sqr_sum: Tensor, num_splits: int | None = None
) -> None:
    """Writes `a @ b.T` to `d`, with `b` rounded to TF32, and each row's sum of squares.

    With `num_splits`, both results have that many parts, which the caller adds up. All but the
    first are zero.
    """
    require_tensor("a", a, BF16)
    require_tensor("b", b, (torch.float32,))
    rows, columns = tensor("a", a, 2).shape[0], tensor("b", b, 2).shape[0]
    if num_splits is not None:
        require_count("num_splits", num_splits)
    parts = [] if num_splits is None else [num_splits]
    for name, result, shape in ("d", d, [rows, columns]), ("sqr_sum", sqr_sum, [rows]):
        require_tensor(name, result, PLAIN)
        if list(result.shape) != parts + shape or result.device != a.device:
            raise ValueError(
                f"{name} is {list(result.shape)} on {result.device}, but must be "
                f"{parts + shape} on {a.device}"
            )
    if num_splits is None:
        d, sqr_sum = d[None], sqr_sum[None]
    wide = a.float()
    gemm(wide, _rounded_to_tf32(b), out=d[0])
    sqr_sum[0] = wide.square_().sum(-1)
    d[1:].zero_()
    sqr_sum[1:].zero_()
