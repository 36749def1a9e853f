"""What the modules share that hold any format: their buffers, and the operands made of them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from .._quantize.operand import Operand
from .._quantize.packed import Packed, column_major
from .._quantize.quantized import dequantize
from . import matrices
from .base import QuantizedModule, frozen

# The types in which the products quantise their input too.
_BYTE_TYPES = {"e4m3": torch.float8_e4m3fn, "int8": torch.int8}
_BUFFERS = (*matrices.TERMS, "order")


class PackedModule(QuantizedModule):
    """Each matrix is a `Packed`, whose other fields are buffers such as `weight_scale`."""

    forms: dict[str, tuple[str, int]]  # the format and the padding of each matrix

    def hold(self, weights: Mapping[str, Packed], quantizes_input: bool) -> None:
        """Each is `[P, N, K]`, as in `matrices`."""
        self.forms = {}
        for name, weight in weights.items():
            weight = matrices.compacted(weight, "global_scale", *["scale"] * quantizes_input)
            if name == "weight":
                weight = matrices.mapped(weight, lambda part: part[0], "data", *_BUFFERS)
            self.forms[name] = weight.format, weight.padding
            self.code_dtype = _BYTE_TYPES[weight.format] if quantizes_input else torch.uint8
            setattr(self, name, frozen(weight.data.contiguous().view(self.code_dtype)))
            for field in _BUFFERS:
                term = getattr(weight, field)
                self.register_buffer(f"{name}_{field}", term if term is None else self._laid(term))

    def _laid(self, term: Tensor) -> Tensor:
        """As the products read it fastest. Torch cannot copy e8m0 on every device."""
        term = term.view(torch.uint8) if term.dtype == torch.float8_e8m0fnu else term
        is_along_k = term.dtype in (torch.int32, torch.float8_e4m3fn)  # orders, and NVFP4's scales
        is_by_groups = self.code_dtype == torch.uint8 and not is_along_k
        return column_major(term) if is_by_groups else term.contiguous()

    def _packed(
        self, name: str, codes: Tensor, terms: Mapping[str, Any], dtype: torch.dtype | None = None
    ) -> Packed:
        format, padding = self.forms[name]
        scale, zero_point, global_scale, order = (terms.get(f"{name}_{f}") for f in _BUFFERS)
        assert scale is not None
        if is_grad_enabled():
            # DDP rewrites buffers before each forward pass, which autograd takes for a change.
            scale, zero_point, global_scale, order = (
                None if term is None else term.data
                for term in (scale, zero_point, global_scale, order)
            )
        if format == "mxfp4":
            scale = scale.view(torch.float8_e8m0fnu)  # type: ignore[union-attr]
        return Packed(codes, format, scale, zero_point, order, -1, padding, global_scale, dtype)

    def operand(self, name: str) -> Operand:
        if self.code_dtype == torch.uint8:
            return self._packed(name, self.codes(name), self._buffers, self.product_dtype)
        scale = getattr(self, f"{name}_scale")
        return self.codes(name), scale.data if is_grad_enabled() else scale

    def matrix(self, name: str, tensors: Mapping[str, Any]) -> Packed:
        """Undoes `hold`, for `tensors` in the place of the module's own."""
        weight = self._packed(name, tensors[name].view(torch.uint8), tensors)
        if name == "weight":
            return matrices.mapped(weight, lambda part: part[None], "data", *_BUFFERS)
        return weight

    def shape_of(self, name: str) -> tuple[int, ...]:
        *rest, depth = self._packed(name, self.codes(name).view(torch.uint8), self._buffers).shape
        return *rest, depth - self.filler_columns

    def values(self, name: str, tensors: Mapping[str, Any], dtype: torch.dtype) -> Tensor:
        values = dequantize(self._packed(name, tensors[name].view(torch.uint8), tensors), dtype)
        return values[:, : -self.filler_columns].contiguous() if self.filler_columns else values

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)  # type: ignore[no-untyped-call]
        for name in self._buffers if not keep_vars else ():
            if prefix + name in destination:  # safetensors takes no other strides
                destination[prefix + name] = destination[prefix + name].contiguous()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:  # type: ignore[override]
        for name in self.MATRICES:
            given = state_dict.get(prefix + name)
            if isinstance(given, Tensor) and given.dtype != self.code_dtype:
                arguments[-1].append(
                    f"{prefix}{name} has dtype {given.dtype}, but must be {self.code_dtype}; "
                    "load unquantised weights before convert_model, not after"
                )
                return
            for key in (f"{prefix}{name}_{field}" for field in matrices.TERMS):
                if isinstance(state_dict.get(key), Tensor) and state_dict[key].dim() > 1:
                    state_dict[key] = self._laid(state_dict[key])
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def _describe(self) -> str:
        formats = " and ".join(dict.fromkeys(format for format, _ in self.forms.values()))
        if self.product_dtype is not None:
            return f"format={formats}, multiplied in FP8"
        return f"format={formats}" + (", quantised input" if self.code_dtype != torch.uint8 else "")
