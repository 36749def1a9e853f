"""What runs between the products, with torch's names and meanings: see docs/tensor.md."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from . import _elementwise, _reductions
from ._elementwise import clamp, div, gelu, to
from ._indexing import index_copy, index_select
from ._norms import batch_norm, group_norm, layer_norm, rms_norm
from ._reductions import norm
from ._softmax import log_softmax, softmax

__all__ = [
    "batch_norm",
    "clamp",
    "div",
    "gelu",
    "group_norm",
    "index_copy",
    "index_select",
    "layer_norm",
    "log_softmax",
    "norm",
    "rms_norm",
    "softmax",
    "to",
]

# The rest are made from tables.
__all__ += [*_elementwise.FUNCTIONS, *_reductions.FUNCTIONS]
globals().update(_elementwise.FUNCTIONS, **_reductions.FUNCTIONS)

if TYPE_CHECKING:

    def __getattr__(name: str) -> Callable[..., Any]: ...
