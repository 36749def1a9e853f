"""Stateless layers for `kernels.kernelize`. Each runs on the parameters of the module it joins."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ._checkpoints import scale_for_each_row, stored_gate_up, stored_weight
from ._dense import linear
from ._finegrained import matmul_grouped
from ._gates import declared_gate
from ._moe import moe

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
        weight = stored_weight(data, self.weight_scale_inv, self.block_size)
        if "n_groups" in self.__dict__:
            return _block_diagonal(self, input, *weight)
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


def _block_diagonal(module: Any, x: Tensor, data: Tensor, scale: Tensor) -> Tensor:
    """Each slice of `x` `[..., groups, K]` meets its own rows of the weight."""
    groups, block_size = module.n_groups, module.block_size
    if x.dim() < 2 or x.shape[-2] != groups:
        raise ValueError(f"input has shape {list(x.shape)}, but must be [..., {groups}, K]")
    height = data.shape[0] // groups
    if scale.numel() == 1:
        scale = scale.reshape(1, 1).expand(groups, 1)
    elif block_size is not None and height % block_size[0]:
        scale = scale_for_each_row(scale, data.shape[0], block_size)
    data, scale = data.unflatten(0, (groups, -1)), scale.unflatten(0, (groups, -1))
    slices = x.movedim(-2, 0)
    if torch.is_grad_enabled() and x.requires_grad:  # the grouped product has no backward pass
        y = torch.stack([linear(slices[g], (data[g], scale[g])) for g in range(groups)], -2)
    else:
        rows = slices.flatten(0, -2)
        offsets = torch.arange(1, groups + 1, device=x.device) * (rows.shape[0] // groups)
        y = matmul_grouped(rows, data, scale, offsets, None, block_size)
        y = y.view(*slices.shape[:-1], height).movedim(0, -2)
    return y if module.bias is None else y + module.bias.view(groups, height).to(y.dtype)
