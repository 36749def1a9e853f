"""What the modules of block-scaled FP8 share: their scales, and rounding changes back into them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._base import modes
from .._quantize.operand import Operand
from .._quantize.packed import Packed
from .._quantize.quantized import Quantized, dequantize
from . import matrices
from .base import QuantizedModule, is_scale, own_tensors
from .rounding import changed_by, recovered
from .scales import BLOCK_SIZES, coarsened, has_scaled_halves, stored_gate_up, stored_weight


def scale_name(matrix: str) -> str:
    return f"{matrix}_scale_inv"


def dequantize_on_load(layer: nn.Linear, state_dict: Any, prefix: str, *_: Any) -> None:
    """A state dict may hold a layer in FP8 that is now left plain. Torch would load its codes."""
    key = f"{prefix}weight"
    if type(layer) is nn.Linear and key in state_dict and scale_name(key) in state_dict:
        weight = stored_weight(state_dict[key], state_dict.pop(scale_name(key)), None)
        state_dict[key] = dequantize(weight, torch.float32).to(layer.weight.dtype)


class FP8Module(QuantizedModule):
    """Each matrix has FP8 codes, and one scale for each block of `block_size`."""

    FIELDS = (*QuantizedModule.FIELDS, "block_size")
    block_size: Any

    def reset_parameters(self) -> None:
        with torch.no_grad():
            for name, tensor in own_tensors(self).items():
                tensor.fill_(1 if is_scale(name) else 0)

    def set_scale(self, name: str, scale: Tensor) -> None:
        self.register_buffer(scale_name(name), self._as_stored(name, scale))

    def _as_stored(self, name: str, scale: Tensor) -> Tensor:
        """Checkpoints have a scalar for a whole matrix, and a scale for each of gate and up."""
        if name == "weight" and self.block_size is None:
            return scale.reshape(())
        return scale.repeat(1, 2, 1) if name == "gate_up_proj" and scale.shape[1] == 1 else scale

    def keep_scales_as_buffers(self) -> None:
        """Those that another library has offloaded or sharded stay where it expects them."""
        for name, tensor in list(self.named_parameters(recurse=False)):
            if is_scale(name) or name in self.MATRICES:
                tensor.requires_grad_(False)
            if is_scale(name) and type(tensor) is nn.Parameter and not tensor.is_meta:
                delattr(self, name)
                self.register_buffer(name, tensor.data)

    def operand(self, name: str) -> Operand:
        stored = stored_gate_up if name == "gate_up_proj" else stored_weight
        return stored(self.codes(name), getattr(self, scale_name(name)), self.block_size)

    def in_blocks(self, name: str, codes: Tensor, scale: Tensor) -> Quantized:
        """Views in which the blocks of each matrix start at its first row."""
        codes, scale = stored_weight(codes, scale, self.block_size)
        if scale.dim() < 2:
            return Quantized(codes, scale.reshape(1, 1))
        if name == "gate_up_proj" and has_scaled_halves(codes, scale, self.block_size):
            if self.interleaved:  # one block, whose scale is stored twice
                return Quantized(codes, scale[:, :1])
            return Quantized(codes.unflatten(1, (2, -1)), scale.unflatten(1, (2, -1)))
        return Quantized(codes, scale)

    def matrix(self, name: str, tensors: Mapping[str, Any]) -> Packed:
        """As `matrices` has it, for `tensors` in the place of the module's own."""
        codes, scale = self.in_blocks(name, tensors[name], tensors[scale_name(name)])
        codes, scale = (part.reshape(-1, *part.shape[-2:]) for part in (codes, scale))
        count = 1 if name == "weight" else len(tensors[name])
        return matrices.regrouped(Packed(codes.view(torch.uint8), "e4m3", scale.float()), count)

    def values(self, name: str, tensors: Mapping[str, Any], dtype: torch.dtype) -> Tensor:
        codes = tensors[name]
        blocks = self.in_blocks(name, codes, tensors[scale_name(name)])
        return dequantize(blocks, dtype).reshape(codes.shape)

    @torch.no_grad()
    def store(self, name: str, codes: Tensor, scale: Tensor) -> None:
        """Overwrites a matrix in place, so that graphs and other holders of it stay right."""
        own_codes, own_scale = self.codes(name), getattr(self, scale_name(name))
        own_codes.copy_(codes.reshape(own_codes.shape))
        shape = own_scale.shape
        scale = scale.reshape(shape if len(shape) < 2 else (*shape[:-2], -1, shape[-1]))
        own_scale.view(scale.dtype).copy_(scale)
        if self._loans and name in self._loans:
            getattr(self, name).data = self.plain_weight(name)

    @torch.no_grad()
    def add_to(self, name: str, change: Tensor) -> None:
        weight = self.in_blocks(name, self.codes(name), getattr(self, scale_name(name)))
        self.store(name, *changed_by(weight, change.reshape(weight.data.shape), self.block_size))

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:  # type: ignore[override]
        for name in self.MATRICES:
            key, scale_key = prefix + name, prefix + scale_name(name)
            own, own_scale = getattr(self, name), getattr(self, scale_name(name))
            given, scale = state_dict.get(key), state_dict.get(scale_key)
            if isinstance(given, Tensor) and given.dtype != own.dtype:
                parts = self._recovered(given, own.shape) if scale is None else None
                if parts is None:
                    arguments[-1].append(
                        f"{key} has dtype {given.dtype}, but must be {own.dtype}; "
                        "load unquantised weights before convert_model, not after"
                    )
                    return
                state_dict[key], scale = parts
            if isinstance(scale, Tensor):
                state_dict[scale_key] = self._fitted(name, scale, own_scale)
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def _recovered(self, weight: Tensor, shape: torch.Size) -> Quantized | None:
        """`save_pretrained` writes some matrices dequantised."""
        weight = weight.mT if self.plain_is_transposed else weight
        if weight.shape != shape or weight.dtype not in modes.PLAIN_TYPES or weight.is_meta:
            return None
        return recovered(weight, self.block_size)

    def _fitted(self, name: str, scale: Tensor, own: Tensor) -> Tensor:
        """`save_pretrained` may also repeat scales for smaller blocks."""
        if scale.dtype == torch.uint8 != own.dtype:  # an exponent, not a value
            scale = scale.view(torch.float8_e8m0fnu)
        if scale.shape == own.shape or scale.dim() < 2 or scale.is_meta:
            return scale
        shape = getattr(self, name).shape
        trials = (coarsened(scale, shape, block, self.block_size) for block in BLOCK_SIZES)
        coarse = next((trial for trial in trials if trial is not None), None)
        return scale if coarse is None else self._as_stored(name, coarse)
