"""Stateless layers for `kernels.kernelize`. Each runs on the parameters of the module it joins."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from ._gemm.linear import linear
from ._models.finegrained import block_diagonal
from ._models.forwards import autocast_input
from ._models.gates import declared_gate
from ._models.scales import stored_gate_up, stored_weight
from ._moe.layer import moe

__all__ = ["FP8Experts", "FP8Linear"]


class FP8Linear(nn.Module):
    """For transformers' `FP8Linear`, and for `FP8GroupedLinear`, which inherits its layer name."""

    can_torch_compile = True
    has_backward = True

    def forward(self: Any, input: Tensor) -> Tensor:
        data = self.weight
        if data.dtype.itemsize > 1:  # a checkpoint may leave such a layer unquantised
            plain: Tensor = type(self).forward(self, input)
            return plain
        input = autocast_input(input)
        weight = stored_weight(data, self.weight_scale_inv, self.block_size)
        if "n_groups" in self.__dict__:
            return block_diagonal(self, input, *weight)
        input_scale = self.activation_scale
        if input_scale is not None:
            input_scale = input_scale.detach()
        return linear(input, weight, self.bias, input_scale=input_scale)


class FP8Experts(nn.Module):
    """For transformers' `FP8Experts`."""

    can_torch_compile = True
    has_backward = True

    def forward(
        self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        if not self.has_gate:
            raise ValueError("the experts have no gate")
        if self.activation_scheme != "dynamic":
            raise ValueError("the experts have static activation scales")
        if self.__dict__.get("has_post_expert_norm"):
            raise ValueError("a norm follows each expert")
        gate_up, down = self.gate_up_proj, self.down_proj
        if gate_up.dtype.itemsize == 1:
            gate_up = stored_gate_up(gate_up, self.gate_up_proj_scale_inv, self.block_size)
        if down.dtype.itemsize == 1:
            down = stored_weight(down, self.down_proj_scale_inv, self.block_size)
        gate = declared_gate(self)
        return moe(hidden_states, gate_up, down, top_k_index, top_k_weights, activation=gate)
