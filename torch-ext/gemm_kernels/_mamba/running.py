"""What the family's calls share: their results, their gradients, and updates in place."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from .._base.calls import any_requires_grad, call, run_raw
from .._base.op import Op
from .._base.transforms import refuse_hidden_derivatives


def require_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} has type {type(value).__name__}, but must be a tensor")


def unwanted(x: Tensor) -> Tensor:
    """Stands for a result that the op leaves out."""
    return x.new_empty(size=(0,))


def laid_out_like(x: Tensor) -> Tensor:
    """For `[batch, channels, tokens]`: keeps channels that are neighbours together."""
    if x.dim() == 3 and x.stride(1) == 1 and x.stride(2) != 1:
        batch, channels, tokens = x.shape
        return x.new_empty_strided((batch, channels, tokens), (channels * tokens, 1, channels))
    return x.new_empty(size=x.shape)


def gradients_like(*inputs: Any) -> tuple[Tensor, ...]:
    return tuple(unwanted(inputs[0]) if x is None else laid_out_like(x) for x in inputs)


def where_given(gradients: Any, inputs: Any) -> list[Tensor | None]:
    return [None if x is None else gradient for gradient, x in zip(gradients, inputs)]


def run(op: Op, function: Any, tensors: tuple[Any, ...], options: tuple[Any, ...]) -> Any:
    """Through the autograd `function` only if a gradient is wanted."""
    if is_grad_enabled() and any_requires_grad(tensors):
        refuse_hidden_derivatives(tensors)
        return function.apply(options, *tensors)
    return call(op, tensors + options, unseen=True)


def update(name: str, op: Op, state: Tensor, x: Tensor, *rest: Any) -> Tensor:
    """Runs an op that changes `state`, and gives a result like `x`."""
    require_tensor("x", x)
    if is_grad_enabled() and any_requires_grad((state, x, *rest)):
        raise NotImplementedError(
            f"a cache passes no gradient, and an argument of {name} requires one; "
            "call it under torch.no_grad(), or detach that argument"
        )
    out = laid_out_like(x)
    run_raw(op.write, out, state, x, *rest)
    if not torch.compiler.is_compiling():  # a graph that saved the old values must know
        torch.autograd.graph.increment_version(state)
    return out
