"""Modules that hold frozen FP8 weights under the names and shapes of public checkpoints."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._base import modes
from .._gemm.dense import linear
from .._moe.layer import moe
from .._quantize.activations import GatedActivation
from . import hosts
from .base import QuantizedModule, frozen
from .finegrained import block_diagonal
from .gates import Gate
from .scales import BlockSize, checked_block, grid_of, stored_gate_up, stored_weight


def autocast_input(x: Tensor) -> Tensor:
    """As autocast hands it to `nn.Linear`."""
    device = "cuda" if x.is_cuda else "cpu"
    if torch.is_autocast_enabled(device) and x.dtype in modes.PLAIN_TYPES:
        return x.to(torch.get_autocast_dtype(device))
    return x


def _fp8(shape: tuple[int, ...], device: Any) -> nn.Parameter:
    return frozen(torch.zeros(shape, dtype=torch.float8_e4m3fn, device=device))


def _scale(shape: tuple[int, ...], device: Any) -> Tensor:
    return torch.ones(shape, dtype=torch.float32, device=device)


def _bias(wanted: bool, shape: tuple[int, ...], device: Any, dtype: Any) -> nn.Parameter | None:
    return nn.Parameter(torch.zeros(shape, dtype=dtype, device=device)) if wanted else None


class _FP8Module(QuantizedModule):
    def _start(self, block_size: BlockSize, dtype: torch.dtype | None) -> None:
        nn.Module.__init__(self)  # nn.Linear would allocate a plain weight
        self.block_size = checked_block(block_size)
        self.compute_dtype = dtype or torch.get_default_dtype()
        hosts.prepare()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "compute_dtype" not in state:  # format version 1
            self.keep_scales_as_buffers()
            self.plain_is_transposed = None if "is_transposed" in state else False
        hosts.prepare()

    def _sharded(self, product: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Has autograd keep FSDP's gathered weights, which FSDP frees, and no narrowed copies."""
        weights = [getattr(self, name) for name in self.MATRICES]
        if self._loans or weights[0].element_size() == 1 or torch.compiler.is_compiling():
            return product(*inputs)
        wide, dtype = {weight.shape: weight for weight in weights}, self.code_dtype

        def pack(tensor: Tensor) -> tuple[Tensor, torch.dtype]:
            kept = wide.get(tensor.shape, tensor) if tensor.dtype == dtype else tensor
            return kept, tensor.dtype

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda kept: kept[0].to(kept[1])):
            return product(*inputs)


class FP8Linear(_FP8Module, nn.Linear):
    """`nn.Linear` with an FP8 `weight` and its `weight_scale_inv`. It starts as zeros.

    With `activation_scheme="static"`, inputs are quantised with `activation_scale`. `dtype` is that
    of the bias and of adapters.
    """

    MATRICES = ("weight",)
    weight_scale_inv: Tensor
    activation_scale: Tensor | None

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

    def forward(self, input: Tensor) -> Tensor:
        if "_is_fsdp_managed_module" in self.__dict__:
            return self._sharded(self._product, autocast_input(input))
        return self._product(autocast_input(input))

    def _product(self, x: Tensor) -> Tensor:
        plain = self.replacement("weight")
        if plain is not None:
            return linear(x, plain.to(x.dtype), self.bias)
        weight = stored_weight(self.codes("weight"), self.weight_scale_inv, self.block_size)
        input_scale = self.activation_scale
        if input_scale is not None:
            input_scale = input_scale.data
        return linear(x, weight, self.bias, input_scale=input_scale)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, block_size={self.block_size}"


class FP8GroupedLinear(FP8Linear):
    """What `patch_model` makes of transformers' block-diagonal layer."""

    def _product(self, x: Tensor) -> Tensor:
        weight = stored_weight(self.codes("weight"), self.weight_scale_inv, self.block_size)
        return block_diagonal(self, x, *weight)


class FP8Experts(_FP8Module):
    """The weights of `moe`: `gate_up_proj`, `down_proj` and their `_scale_inv`. It starts as zeros.

    With `bias` there are also `gate_up_proj_bias` and `down_proj_bias`, of type `dtype`.
    """

    MATRICES = ("gate_up_proj", "down_proj")
    gate_up_proj_scale_inv: Tensor
    down_proj_scale_inv: Tensor
    gate_up_proj_bias: Tensor | None
    down_proj_bias: Tensor | None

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

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if "_is_fsdp_managed_module" in self.__dict__:
            return self._sharded(self._product, hidden_states, top_k_index, top_k_weights)
        return self._product(hidden_states, top_k_index, top_k_weights)

    def _product(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if self._loans and any(self.replacement(name) is not None for name in self.MATRICES):
            dtype = torch.bfloat16 if x.is_cuda and x.dtype == torch.float32 else x.dtype
            stacks = [self._adapted(name).to(dtype) for name in self.MATRICES]
            return self._moe(x.to(dtype), stacks[0], stacks[1], ids, weights).to(x.dtype)
        block = self.block_size
        gate_up = stored_gate_up(self.codes("gate_up_proj"), self.gate_up_proj_scale_inv, block)
        down = stored_weight(self.codes("down_proj"), self.down_proj_scale_inv, block)
        return self._moe(x, gate_up, down, ids, weights)

    def _adapted(self, name: str) -> Tensor:
        weight = self.replacement(name)
        return self.plain_weight(name) if weight is None else weight

    def _moe(self, x: Tensor, gate_up: Any, down: Any, ids: Tensor, weights: Tensor) -> Tensor:
        return moe(
            x,
            gate_up,
            down,
            ids,
            weights,
            activation=self.activation,
            interleaved=self.interleaved,
            gate_up_bias=self.gate_up_proj_bias,
            down_bias=self.down_proj_bias,
        )

    def extra_repr(self) -> str:
        experts, hidden, inner = self.down_proj.shape
        return (
            f"num_experts={experts}, hidden_size={hidden}, intermediate_size={inner}, "
            f"activation={self.activation!r}, block_size={self.block_size}"
        )
