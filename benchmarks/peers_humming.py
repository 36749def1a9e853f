"""Humming's product with 4-bit weights."""

from __future__ import annotations

import functools
import importlib
from typing import Any

from torch import Tensor

from .timing import Run


def humming_int4(x: Tensor, weight: Tensor, group_size: int, copies: int) -> Run:
    """It quantises `weight` itself and compiles in its first call, which a race does not time."""

    def layer() -> Any:
        library = importlib.import_module("humming.layer")
        config = {"dtype": "int4", "group_size": group_size}
        made = library.HummingLayer(*weight.shape, config, torch_dtype=x.dtype).to(x.device)
        made.load_from_unquantized(weight)
        made.transform()
        return made

    layers = functools.cache(lambda: [layer() for _ in range(copies)])
    return lambda call: layers()[call % copies](x)
