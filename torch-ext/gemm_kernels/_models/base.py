"""What all quantised modules share: codes and scales that survive what is done to a module."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from .._base import modes
from .._quantize.operand import Operand

_TERMS = ("_scale", "_scale_inv", "_zero_point", "_order")


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


def is_scale(name: str) -> bool:
    """Or another of the terms that give codes their values."""
    return name.endswith(_TERMS)


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))


def apply_keeping_types(
    module: nn.Module, fn: Callable[[Tensor], Tensor], recurse: bool = True
) -> Any:
    """`Module._apply` without casts of codes and scales, which torch takes for plain floats."""
    tensors = own_tensors(module).items()
    kept = [tensor for name, tensor in tensors if is_scale(name) or tensor.element_size() == 1]

    def keeping_types(tensor: Tensor) -> Tensor:
        if not any(tensor is other for other in kept):
            return fn(tensor)
        trial = fn(torch.empty(0, dtype=tensor.dtype, device=tensor.device))
        return fn(tensor) if trial.dtype == tensor.dtype else tensor.to(trial.device)

    return nn.Module._apply(module, keeping_types, recurse)  # type: ignore[no-untyped-call]


def _as_bytes(tensor: Tensor | None) -> Any:
    """`pickle.loads` cannot read a tensor of 8-bit floats, though `torch.load` can."""
    if tensor is None or type(tensor) not in (Tensor, nn.Parameter):
        return tensor
    if tensor.itemsize > 1 or not tensor.is_floating_point():
        return tensor
    return tensor.detach().view(torch.uint8), tensor.dtype, vars(tensor)


def _restore_types(tensors: dict[str, Any], wrap: Callable[[Tensor], Tensor]) -> None:
    for name, stored in tensors.items():
        if isinstance(stored, tuple):
            codes, dtype, attributes = stored
            tensors[name] = wrap(codes.view(dtype))
            vars(tensors[name]).update(attributes)


class _Loan(NamedTuple):
    codes: Any
    plain: nn.Parameter


class QuantizedModule(nn.Module):
    """Each of its `MATRICES` is a frozen parameter of codes, with buffers of scales.

    Scales are buffers because FSDP would round parameters to its own type, and refuses scalars.
    """

    # The attributes that a plain module lacks.
    FIELDS: ClassVar[tuple[str, ...]] = (
        *("MATRICES", "compute_dtype", "code_dtype", "replaces_plain", "plain_class"),
        *("plain_is_transposed", "shards", "_loans", "product_dtype", "filler_columns"),
    )
    MATRICES: tuple[str, ...]
    compute_dtype: torch.dtype = torch.bfloat16  # the model's type; peft knows it by this name
    code_dtype: torch.dtype = torch.float8_e4m3fn
    product_dtype: torch.dtype | None = None  # the `compute_dtype` of its 4-bit operands
    replaces_plain = False  # whether the model's own code would build a plain module here
    plain_class: type | None = None
    plain_is_transposed: bool | None = False
    shards: dict[str, Any] | None = None  # of each matrix of which this rank holds a part
    filler_columns = 0  # how many of a linear layer's last columns only fill its groups
    _loans: dict[str, _Loan] | None = None

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        for kind in ("_parameters", "_buffers"):
            state[kind] = {name: _as_bytes(tensor) for name, tensor in state[kind].items()}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        _restore_types(state["_parameters"], frozen)
        _restore_types(state["_buffers"], Tensor.detach)
        super().__setstate__(state)  # type: ignore[no-untyped-call]

    def operand(self, name: str) -> Operand:
        """A matrix as the products take it."""
        raise NotImplementedError

    def shape_of(self, name: str) -> tuple[int, ...]:
        """In elements."""
        return tuple(self.codes(name).shape)

    def values(self, name: str, tensors: Mapping[str, Any], dtype: torch.dtype) -> Tensor:
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self.compute_dtype = fn(torch.empty(0, dtype=self.compute_dtype, device="cpu")).dtype
        return apply_keeping_types(self, fn, recurse)

    def codes(self, name: str) -> Tensor:
        loan = self._loans and self._loans.get(name)
        codes: Tensor = loan.codes if loan else getattr(self, name)
        # FSDP's mixed precision widens parameters, which changes no value of a byte.
        return codes.to(self.code_dtype) if "_is_fsdp_managed_module" in self.__dict__ else codes

    def plain_weight(self, name: str, tensors: Mapping[str, Any] | None = None) -> Tensor:
        """The values of a matrix, or of other `tensors` in the place of the module's own."""
        if tensors is None:
            tensors = {**self._parameters, **self._buffers, name: self.codes(name)}
        dtype = self.compute_dtype if self.compute_dtype in modes.PLAIN_TYPES else torch.float32
        return self.values(name, tensors, dtype).to(self.compute_dtype)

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
