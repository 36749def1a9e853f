"""The ops that `gemm` and `linear` use for a 2:4 sparse weight."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._base.op import Op
from .products import GATED, product_shape, result_type


def _product(a: Tensor, a_scale: Any, b: Tensor, b_scale: Any, *rest: Any) -> Tensor:
    dtype = result_type(a, a_scale, b_scale, mode=rest[1])
    return a.new_empty(size=product_shape(a.shape, b.shape), dtype=dtype)


def _layer(x: Tensor, weight: Tensor, scale: Any, indices: Any, mode: int, *_: Any) -> Tensor:
    shape = [*product_shape(x.shape, weight.shape)]
    if shape and mode & GATED:
        shape[-1] //= 2
    return x.new_empty(size=shape)


SPARSE_GEMM = Op("sparse_gemm", _product)
SPARSE_LINEAR = Op("sparse_linear", _layer)
