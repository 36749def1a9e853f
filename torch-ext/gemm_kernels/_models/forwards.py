"""The forward passes of quantised linear layers and experts, whatever their format."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._base import modes
from .._gemm.linear import linear
from .._moe.layer import moe
from . import hosts, parallel
from .base import QuantizedModule
from .gates import Gate


def autocast_input(x: Tensor) -> Tensor:
    """As autocast hands it to `nn.Linear`."""
    device = "cuda" if x.is_cuda else "cpu"
    if torch.is_autocast_enabled(device) and x.dtype in modes.PLAIN_TYPES:
        return x.to(torch.get_autocast_dtype(device))
    return x


class _Forward(QuantizedModule):
    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        hosts.prepare()

    def _under_fsdp(self, product: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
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


class LinearForward(_Forward, nn.Linear):
    MATRICES = ("weight",)
    activation_scale: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        x = autocast_input(input)
        if "_is_fsdp_managed_module" in self.__dict__:
            return self._under_fsdp(self._product, x, self.bias)
        if self.shards and hasattr(x, "to_local"):
            return parallel.distributed_product(self._product, x, self.bias, self.shards["weight"])
        return self._product(x, self.bias)

    def _product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        plain = self.replacement("weight")
        if plain is not None:
            return linear(x, plain.to(x.dtype), bias)
        if self.filler_columns:
            x = nn.functional.pad(x, (0, self.filler_columns))
        if self.product_dtype is not None and x.dtype == torch.float32:
            # 4-bit products in FP8 take their input in 16 bits.
            return linear(x.bfloat16(), self.operand("weight"), bias).float()
        input_scale = self.activation_scale
        if input_scale is not None:
            input_scale = input_scale.data
        return linear(x, self.operand("weight"), bias, input_scale=input_scale)


class ExpertsForward(_Forward):
    FIELDS = (*QuantizedModule.FIELDS, "activation", "interleaved")
    MATRICES = ("gate_up_proj", "down_proj")  # without a gate, the first is "up_proj"
    activation: Gate
    interleaved: bool
    down_proj_bias: Tensor | None

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if "_is_fsdp_managed_module" in self.__dict__:
            return self._under_fsdp(self._product, hidden_states, top_k_index, top_k_weights)
        return self._product(hidden_states, top_k_index, top_k_weights)

    def _product(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        first, second = self.MATRICES
        is_adapted = self._loans and any(self.replacement(n) is not None for n in self.MATRICES)
        if not is_adapted and self.code_dtype != torch.uint8:
            return self._moe(x, self.operand(first), self.operand(second), ids, weights)
        # On CUDA and for products in FP8, these experts take their input in 16 bits.
        is_narrow = x.is_cuda or (self.product_dtype is not None and not is_adapted)
        dtype = torch.bfloat16 if is_narrow and x.dtype == torch.float32 else x.dtype
        up, down = (
            self._adapted(name).to(dtype) if is_adapted else self.operand(name)
            for name in self.MATRICES
        )
        return self._moe(x.to(dtype), up, down, ids, weights).to(x.dtype)

    def _adapted(self, name: str) -> Tensor:
        weight = self.replacement(name)
        return self.plain_weight(name) if weight is None else weight

    def _moe(self, x: Tensor, up: Any, down: Any, ids: Tensor, weights: Tensor) -> Tensor:
        first = self.MATRICES[0]
        return moe(
            x,
            up,
            down,
            ids,
            weights,
            activation=self.activation,
            gated=first == "gate_up_proj",
            interleaved=self.interleaved,
            gate_up_bias=getattr(self, f"{first}_bias"),
            down_bias=self.down_proj_bias,
        )
