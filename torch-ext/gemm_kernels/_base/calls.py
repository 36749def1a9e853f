"""Calls an op, with Python's exception classes and a backward pass that fails where there is none.

The ops have no autograd kernels, which would cost every call host time. Only a call that autograd
would have recorded pays for a node in the graph.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from .._ops import ops
from .errors import translated
from .modes import FP8_TYPES
from .transforms import refuse_hidden_derivatives


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, *inputs: Tensor) -> Tensor:
        ctx.forms = [(tensor.shape, tensor.dtype) for tensor in inputs]
        # The compiler forbids an alias of an input here, and removes the copy itself.
        return result.clone() if torch.compiler.is_compiling() else result.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refusal = run(ops.refuse_backward.default, gradient)
        return (None, *[refusal.to(dtype).expand(shape) for shape, dtype in ctx.forms])


def run(op: Callable[..., Any], *arguments: object) -> Any:
    """Runs an op unseen by autograd."""
    refuse_hidden_derivatives(arguments)
    try:
        return op(*arguments)
    except RuntimeError as error:
        raise translated(error) from None


def constant_when_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.assume_constant_result`, without the seconds that importing it takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def any_requires_grad(*values: object) -> bool:
    for value in values:  # noqa: SIM110, since a generator costs host time
        if isinstance(value, Tensor) and value.requires_grad:
            return True
    return False


def without_backward(result: Tensor, inputs: Iterable[object]) -> Tensor:
    """`result`, tied to the inputs that require a gradient by a node that refuses to give one."""
    needy = [value for value in inputs if isinstance(value, Tensor) and value.requires_grad]
    if not needy or not result.is_floating_point():
        return result
    tied: Tensor = _NoBackward.apply(result, *needy)  # type: ignore[no-untyped-call]
    return tied


def differentiable(
    function: Any, options: tuple[Any, ...], tensors: tuple[Any, ...], frozen: tuple[Any, ...]
) -> Tensor:
    """Applies an autograd function. A gradient is refused to `frozen`, and to any FP8 tensor."""
    refuse_hidden_derivatives(tensors)
    fp8 = [value for value in tensors if isinstance(value, Tensor) and value.dtype in FP8_TYPES]
    return without_backward(function.apply(options, *tensors), (*frozen, *fp8))


def call(op: Callable[..., Any], *arguments: object) -> Any:
    """Runs an op that returns a tensor or a tuple of them."""
    result = run(op, *arguments)
    if is_grad_enabled():
        for value in arguments:
            if isinstance(value, Tensor) and value.requires_grad:
                if isinstance(result, tuple):
                    return tuple(without_backward(part, arguments) for part in result)
                return without_backward(result, arguments)
    return result


def call_into(op: Callable[..., Any], out: Tensor, out_dtype: object, *arguments: object) -> Tensor:
    """Runs an op that writes its first argument."""
    if not isinstance(out, Tensor):
        raise TypeError(f"out has type {type(out).__name__}, but must be a tensor or None")
    if out_dtype is not None and out_dtype != out.dtype:
        raise TypeError(f"out_dtype is {out_dtype}, but out has dtype {out.dtype}; leave one out")
    if out.requires_grad and out.is_leaf and is_grad_enabled():
        raise ValueError("out is a leaf that requires grad; write to it under torch.no_grad()")
    run(op, out, *arguments)
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(out)  # a graph that saved the old values must know
    if is_grad_enabled():
        for value in (out, *arguments):
            if isinstance(value, Tensor) and value.requires_grad:
                return out.copy_(without_backward(out.detach(), (out, *arguments)))
    return out
