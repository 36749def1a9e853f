"""What the FP8 modules share: codes and scales that survive what is done to a torch module."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from .._base import modes
from .._quantize.quantized import Quantized, dequantize
from .rounding import changed_by, recovered
from .scales import BLOCK_SIZES, coarsened, has_scaled_halves, stored_weight


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


def scale_name(matrix: str) -> str:
    return f"{matrix}_scale_inv"


def is_scale(name: str) -> bool:
    return name.endswith(("_scale_inv", "activation_scale"))


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))


def apply_keeping_types(
    module: nn.Module, fn: Callable[[Tensor], Tensor], recurse: bool = True
) -> Any:
    """`Module._apply` without casts of FP8 codes and scales, which torch takes for plain floats."""
    tensors = own_tensors(module).items()
    kept = [tensor for name, tensor in tensors if is_scale(name) or tensor.element_size() == 1]

    def keeping_types(tensor: Tensor) -> Tensor:
        if not any(tensor is other for other in kept):
            return fn(tensor)
        trial = fn(torch.empty(0, dtype=tensor.dtype, device=tensor.device))
        return fn(tensor) if trial.dtype == tensor.dtype else tensor.to(trial.device)

    return nn.Module._apply(module, keeping_types, recurse)  # type: ignore[no-untyped-call]


def dequantize_on_load(layer: nn.Linear, state_dict: Any, prefix: str, *_: Any) -> None:
    """A state dict may hold a layer in FP8 that is now left plain. Torch would load its codes."""
    key = f"{prefix}weight"
    if type(layer) is nn.Linear and key in state_dict and scale_name(key) in state_dict:
        weight = stored_weight(state_dict[key], state_dict.pop(scale_name(key)), None)
        state_dict[key] = dequantize(weight, torch.float32).to(layer.weight.dtype)


class _Loan(NamedTuple):
    codes: Any
    plain: nn.Parameter


class QuantizedModule(nn.Module):
    """Each of its `MATRICES` is a frozen parameter of FP8 codes, with a buffer of scales.

    Scales are buffers because FSDP would round parameters to its own type, and refuses scalars.
    """

    MATRICES: ClassVar[tuple[str, ...]]
    block_size: Any
    compute_dtype: torch.dtype = torch.bfloat16  # the model's type; peft knows it by this name
    code_dtype: torch.dtype = torch.float8_e4m3fn
    replaces_plain = False  # whether the model's own code would build a plain module here
    plain_is_transposed: bool | None = False
    _loans: dict[str, _Loan] | None = None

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

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self.compute_dtype = fn(torch.empty(0, dtype=self.compute_dtype, device="cpu")).dtype
        return apply_keeping_types(self, fn, recurse)

    def codes(self, name: str) -> Tensor:
        loan = self._loans and self._loans.get(name)
        codes: Tensor = loan.codes if loan else getattr(self, name)
        # FSDP's mixed precision widens every float parameter, which changes no FP8 value.
        return codes.to(self.code_dtype) if "_is_fsdp_managed_module" in self.__dict__ else codes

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

    def plain_weight(self, name: str, stored: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """The values of a matrix, or of other codes and scales in its place."""
        codes, scale = stored or (self.codes(name), getattr(self, scale_name(name)))
        dtype = self.compute_dtype if self.compute_dtype in modes.PLAIN_TYPES else torch.float32
        values = dequantize(self.in_blocks(name, codes, scale), dtype)
        return values.reshape(codes.shape).to(self.compute_dtype)

    def lend(self, name: str) -> bool:
        """Shows a plain weight in place of the codes. False if it does so already."""
        if self._loans and name in self._loans:
            return False
        loan = _Loan(getattr(self, name), frozen(self.plain_weight(name)))
        self._loans = {**(self._loans or {}), name: loan}
        self.__dict__.pop(name, None)  # where DataParallel's replicas keep it
        self._parameters[name] = loan.plain
        return True

    def take_back(self, name: str) -> None:
        if self._loans and name in self._loans:
            self._parameters[name] = self._loans.pop(name).codes

    def replacement(self, name: str) -> Tensor | None:
        """The weight that a borrower has put in place of the one that it was lent."""
        if not self._loans or name not in self._loans:
            return None
        weight: Tensor = getattr(self, name)
        return None if weight is self._loans[name].plain else weight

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
