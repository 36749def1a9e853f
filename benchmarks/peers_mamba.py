"""`mamba_ssm`'s Triton code, and transformers' torch path."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from typing import Any

_MODULES = {
    "mamba_chunk_scan_combined": "ssd_combined",
    "selective_state_update": "selective_state_update",
}


@functools.cache
def triton_function(name: str) -> Callable[..., Any]:
    """The package's own `__init__` wants its compiled extension, so a source tree is not run."""
    if "mamba_ssm" not in sys.modules:
        spec = importlib.util.find_spec("mamba_ssm")
        if spec is None:
            raise ModuleNotFoundError("put a checkout of mamba_ssm on PYTHONPATH")
        sys.modules["mamba_ssm"] = importlib.util.module_from_spec(spec)
    module = importlib.import_module(f"mamba_ssm.ops.triton.{_MODULES[name]}")
    function: Callable[..., Any] = getattr(module, name)
    return function


def torch_selective_scan() -> Callable[..., Any]:
    module = importlib.import_module("transformers.models.mamba.modeling_mamba")
    function: Callable[..., Any] = inspect.unwrap(module.mamba_selective_scan)
    return function
