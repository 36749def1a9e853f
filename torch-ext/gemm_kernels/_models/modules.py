"""Modules that hold frozen weights; block-scaled FP8 under the names of public checkpoints."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from .._base import modes
from .._quantize.activations import GatedActivation
from . import hosts
from .base import frozen
from .finegrained import block_diagonal
from .forwards import ExpertsForward, LinearForward
from .fp8 import FP8Module
from .gates import Gate
from .packed import PackedModule
from .scales import BlockSize, checked_block, grid_of, stored_weight


def _fp8(shape: tuple[int, ...], device: Any) -> nn.Parameter:
    return frozen(torch.zeros(shape, dtype=torch.float8_e4m3fn, device=device))


def _scale(shape: tuple[int, ...], device: Any) -> Tensor:
    return torch.ones(shape, dtype=torch.float32, device=device)


def _bias(wanted: bool, shape: tuple[int, ...], device: Any, dtype: Any) -> nn.Parameter | None:
    return nn.Parameter(torch.zeros(shape, dtype=dtype, device=device)) if wanted else None


class _FP8Module(FP8Module):
    def _start(self, block_size: BlockSize, dtype: torch.dtype | None) -> None:
        nn.Module.__init__(self)  # nn.Linear would allocate a plain weight
        self.block_size = checked_block(block_size)
        self.compute_dtype = dtype or torch.get_default_dtype()
        hosts.prepare()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "compute_dtype" not in state:  # format version 1
            self.keep_scales_as_buffers()
            self.plain_is_transposed = None if "is_transposed" in state else False


class FP8Linear(_FP8Module, LinearForward):
    """`nn.Linear` with an FP8 `weight` and its `weight_scale_inv`. It starts as zeros.

    With `activation_scheme="static"`, inputs are quantised with `activation_scale`. `dtype` is that
    of the bias and of adapters.
    """

    weight_scale_inv: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        block_size: BlockSize = (128, 128),
        activation_scheme: str = "dynamic",
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self._start(block_size, dtype)
        static = modes.choose("activation_scheme", activation_scheme, {"dynamic": 0, "static": 1})
        self.in_features, self.out_features = in_features, out_features
        self.weight = _fp8((out_features, in_features), device)
        self.register_parameter("bias", _bias(bias, (out_features,), device, dtype))
        grid = () if block_size is None else grid_of(self.weight.shape, block_size)
        self.register_buffer("weight_scale_inv", _scale(grid, device))
        self.register_buffer("activation_scale", _scale((), device) if static else None)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, block_size={self.block_size}"


class FP8GroupedLinear(FP8Linear):
    """What `patch_model` makes of transformers' block-diagonal layer."""

    def _product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        weight = stored_weight(self.codes("weight"), self.weight_scale_inv, self.block_size)
        return block_diagonal(self, x, *weight)


class FP8Experts(_FP8Module, ExpertsForward):
    """The weights of `moe`: `gate_up_proj`, `down_proj` and their `_scale_inv`. It starts as zeros.

    With `bias` there are also `gate_up_proj_bias` and `down_proj_bias`, of type `dtype`.
    """

    FIELDS = (*ExpertsForward.FIELDS, "block_size")
    gate_up_proj_scale_inv: Tensor
    down_proj_scale_inv: Tensor
    gate_up_proj_bias: Tensor | None

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        *,
        activation: Gate = "silu",
        interleaved: bool = False,
        block_size: BlockSize = (128, 128),
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self._start(block_size, dtype)
        name = activation.name if isinstance(activation, GatedActivation) else activation
        modes.choose("activation", name, modes.GATES)
        self.activation, self.interleaved = activation, interleaved
        both = 2 * intermediate_size
        rows, cols = grid_of((both, hidden_size), block_size)
        self.gate_up_proj = _fp8((num_experts, both, hidden_size), device)
        self.register_buffer(
            "gate_up_proj_scale_inv", _scale((num_experts, max(rows, 2), cols), device)
        )
        self.gate_up_proj_bias = _bias(bias, (num_experts, both), device, dtype)
        rows, cols = grid_of((hidden_size, intermediate_size), block_size)
        self.down_proj = _fp8((num_experts, hidden_size, intermediate_size), device)
        self.register_buffer("down_proj_scale_inv", _scale((num_experts, rows, cols), device))
        self.down_proj_bias = _bias(bias, (num_experts, hidden_size), device, dtype)

    def extra_repr(self) -> str:
        experts, hidden, inner = self.down_proj.shape
        return (
            f"num_experts={experts}, hidden_size={hidden}, intermediate_size={inner}, "
            f"activation={self.activation!r}, block_size={self.block_size}"
        )


class QuantizedLinear(PackedModule, LinearForward):
    """What `from_pretrained` and `convert_model` make of an `nn.Linear`."""

    FIELDS = (*LinearForward.FIELDS, "forms")

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._describe()}"


class QuantizedExperts(PackedModule, ExpertsForward):
    """What `from_pretrained` and `convert_model` make of transformers' experts."""

    FIELDS = (*ExpertsForward.FIELDS, "forms")

    def extra_repr(self) -> str:
        return f"{len(self.codes('down_proj'))} experts, {self.activation!r}, {self._describe()}"
