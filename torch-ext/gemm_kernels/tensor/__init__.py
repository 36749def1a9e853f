"""What runs between the products, with torch's names and meanings: see docs/tensor.md."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from . import _elementwise, _fft, _images, _reductions
from ._elementwise import clamp, div, gelu, to
from ._indexing import index_copy, index_select
from ._norms import batch_norm, group_norm, layer_norm, rms_norm
from ._random import normal, uniform
from ._reductions import norm
from ._softmax import log_softmax, softmax
from ._solvers import (
    cholesky_ex,
    cholesky_solve,
    eigh_ex,
    geqrf,
    lu_factor_ex,
    lu_solve,
    ormqr,
    svd_ex,
)

__all__ = [
    "batch_norm",
    "cholesky_ex",
    "cholesky_solve",
    "clamp",
    "div",
    "eigh_ex",
    "gelu",
    "geqrf",
    "group_norm",
    "index_copy",
    "index_select",
    "layer_norm",
    "log_softmax",
    "lu_factor_ex",
    "lu_solve",
    "norm",
    "normal",
    "ormqr",
    "rms_norm",
    "softmax",
    "svd_ex",
    "to",
    "uniform",
]

# The rest are made from tables.
_MADE = {**_elementwise.FUNCTIONS, **_reductions.FUNCTIONS, **_images.FUNCTIONS, **_fft.FUNCTIONS}
__all__ += [*_MADE]
globals().update(_MADE)

if TYPE_CHECKING:

    def __getattr__(name: str) -> Callable[..., Any]: ...
