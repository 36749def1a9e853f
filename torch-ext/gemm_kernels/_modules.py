"""Modules that hold frozen FP8 weights under the names and shapes of public checkpoints."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from . import _modes
from ._activations import GatedActivation
from ._checkpoints import BlockSize, stored_gate_up, stored_weight
from ._dense import linear
from ._gates import Gate
from ._moe import moe
from ._quantized import BLOCK_SIDES, block_count

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def checked_block(block_size: Any) -> tuple[int, int] | None:
    if block_size is None:
        return None
    if isinstance(block_size, (tuple, list)) and len(block_size) == 2:
        rows, cols = block_size
        if rows in BLOCK_SIDES and cols in BLOCK_SIDES[1:]:
            return int(rows), int(cols)
    raise ValueError(
        f"block_size is {block_size!r}, but must be None or a pair of 1, 32, 64 or 128 rows "
        "and 32, 64 or 128 columns"
    )


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


def _fp8(shape: tuple[int, ...], device: Any) -> nn.Parameter:
    return frozen(torch.zeros(shape, dtype=torch.float8_e4m3fn, device=device))


def _scale(shape: tuple[int, ...], device: Any) -> nn.Parameter:
    return frozen(torch.ones(shape, dtype=torch.float32, device=device))


def _bias(wanted: bool, shape: tuple[int, ...], device: Any, dtype: Any) -> nn.Parameter | None:
    return nn.Parameter(torch.zeros(shape, dtype=dtype, device=device)) if wanted else None


def _blocks(rows: int, cols: int, block_size: BlockSize) -> tuple[int, int]:
    if block_size is None:
        return 1, 1
    return block_count(rows, block_size[0]), block_count(cols, block_size[1])


class _QuantizedModule(nn.Module):
    """Keeps torch from casting FP8 data and scales, which it treats like any other floats."""

    def reset_parameters(self) -> None:
        with torch.no_grad():
            for name, parameter in self.named_parameters(recurse=False):
                parameter.fill_(1 if "scale" in name else 0)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        kept = [p for name, p in self.named_parameters(recurse=False) if not name.endswith("bias")]

        def keeping_types(tensor: Tensor) -> Tensor:
            if not any(tensor is parameter for parameter in kept):
                return fn(tensor)
            bits = tensor.detach().view(_INTEGERS[tensor.element_size()])
            moved = fn(bits)
            # `Module.type` casts integers too.
            return (
                moved.view(tensor.dtype) if moved.dtype == bits.dtype else tensor.to(moved.device)
            )

        return super()._apply(keeping_types, recurse)  # type: ignore[no-untyped-call]

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:  # type: ignore[override]
        errors = arguments[-1]
        for name, parameter in self.named_parameters(recurse=False):
            given = getattr(state_dict.get(prefix + name), "dtype", parameter.dtype)
            if given != parameter.dtype and parameter.dtype in _modes.FP8_TYPES:
                errors.append(
                    f"{prefix}{name} has dtype {given}, but must be {parameter.dtype}; "
                    "load unquantised weights before convert_model, not after"
                )
                return
            if given == torch.uint8:  # a scale's exponent, which must not be read as its value
                state_dict[prefix + name] = state_dict[prefix + name].view(torch.float8_e8m0fnu)
        super()._load_from_state_dict(state_dict, prefix, *arguments)


class FP8Linear(_QuantizedModule, nn.Linear):
    """`nn.Linear` with an FP8 `weight` and its `weight_scale_inv`. It starts as zeros.

    With `activation_scheme="static"`, inputs are quantised with the parameter `activation_scale`.
    `dtype` is that of the bias.
    """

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
        nn.Module.__init__(self)  # nn.Linear would allocate a plain weight
        static = _modes.choose("activation_scheme", activation_scheme, {"dynamic": 0, "static": 1})
        self.in_features, self.out_features = in_features, out_features
        self.block_size = checked_block(block_size)
        blocks = () if block_size is None else _blocks(out_features, in_features, block_size)
        self.weight = _fp8((out_features, in_features), device)
        self.register_parameter("bias", _bias(bias, (out_features,), device, dtype))
        self.weight_scale_inv = _scale(blocks, device)
        self.activation_scale = _scale((), device) if static else None

    def forward(self, input: Tensor) -> Tensor:
        weight = stored_weight(self.weight, self.weight_scale_inv, self.block_size)
        return linear(input, weight, self.bias, input_scale=self.activation_scale)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, block_size={self.block_size}"


class FP8Experts(_QuantizedModule):
    """The weights of `moe`: `gate_up_proj`, `down_proj` and their `_scale_inv`. It starts as zeros.

    With `bias` there are also `gate_up_proj_bias` and `down_proj_bias`, of type `dtype`.
    """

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
        super().__init__()
        name = activation.name if isinstance(activation, GatedActivation) else activation
        _modes.choose("activation", name, _modes.GATES)
        self.activation, self.interleaved = activation, interleaved
        self.block_size = checked_block(block_size)
        both = 2 * intermediate_size
        rows, cols = _blocks(both, hidden_size, block_size)
        self.gate_up_proj = _fp8((num_experts, both, hidden_size), device)
        self.gate_up_proj_scale_inv = _scale((num_experts, max(rows, 2), cols), device)
        self.gate_up_proj_bias = _bias(bias, (num_experts, both), device, dtype)
        rows, cols = _blocks(hidden_size, intermediate_size, block_size)
        self.down_proj = _fp8((num_experts, hidden_size, intermediate_size), device)
        self.down_proj_scale_inv = _scale((num_experts, rows, cols), device)
        self.down_proj_bias = _bias(bias, (num_experts, hidden_size), device, dtype)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return moe(
            hidden_states,
            stored_gate_up(self.gate_up_proj, self.gate_up_proj_scale_inv, self.block_size),
            stored_weight(self.down_proj, self.down_proj_scale_inv, self.block_size),
            top_k_index,
            top_k_weights,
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
