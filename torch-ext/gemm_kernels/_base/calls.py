"""Calls an op, with Python's exception classes and a backward pass that fails where there is none.

The ops have no autograd kernels, which would cost every call host time. Only a call that autograd
would have recorded pays for a node in the graph.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _any_requires_grad, _are_functorch_transforms_active, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from .._ops import ops
from .errors import translated
from .modes import FP8_TYPES
from .op import Op, register_fake
from .transforms import refuse_hidden_derivatives

register_fake("refuse_backward", lambda gradient: gradient.new_empty((), dtype=torch.float32))


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, *inputs: Tensor) -> Tensor:
        ctx.forms = [(tensor.shape, tensor.dtype) for tensor in inputs]
        # The compiler forbids an alias of an input here, and removes the copy itself.
        return result.clone() if torch.compiler.is_compiling() else result.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refusal = run_raw(ops.refuse_backward.default, gradient)
        return (None, *[refusal.to(dtype).expand(shape) for shape, dtype in ctx.forms])


def run_raw(op: Callable[..., Any], *arguments: object) -> Any:
    """Runs an op of torch's dispatcher, unseen by autograd."""
    refuse_hidden_derivatives(arguments)
    try:
        return op(*arguments)
    except RuntimeError as error:
        raise translated(error) from None


def _compiler_can_write(arguments: tuple[Any, ...]) -> bool:
    """Inductor fails on an op that writes beside types that Triton lacks: e8m0, FP8 before 8.9."""
    first = arguments[0]
    return (
        isinstance(first, Tensor)
        and (not first.is_cuda or torch.cuda.get_device_capability(first.device) >= (8, 9))
        and not any([isinstance(t, Tensor) and t.dtype == torch.float8_e8m0fnu for t in arguments])
    )


def call(op: Op, arguments: tuple[Any, ...], *, unseen: bool = False) -> Any:
    """Makes an op's results and runs it. Each step here costs every call host time.

    The results refuse a gradient to any argument that requires one, unless the call is to be
    `unseen` by autograd.
    """
    if _are_functorch_transforms_active() or forward_ad._current_level >= 0:
        results = run_raw(op.functional, *arguments)
    elif is_dynamo_compiling() and _compiler_can_write(arguments):
        results = op.results(*arguments)  # the graph then makes them, with no call into Python
        op.write(*(results if op.outputs > 1 else (results,)), *arguments)
    elif is_dynamo_compiling() or _len_torch_dispatch_stack():  # or another tracer
        results = run_raw(op.functional, *arguments)
    else:
        try:
            try:
                results = op.results(*arguments)
            except (AttributeError, TypeError, NotImplementedError):
                # Some argument is no dense tensor. The op names it before it reads its results.
                op.write(*[None] * op.outputs, *arguments)
                raise
            op.write_eagerly(*((results,) if op.outputs == 1 else results) + arguments)
        except RuntimeError as error:
            raise translated(error) from None
    if not unseen and is_grad_enabled() and any_requires_grad(arguments):
        if op.outputs > 1:
            return tuple(without_backward(part, arguments) for part in results)
        return without_backward(results, arguments)
    return results


def constant_when_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.assume_constant_result`, without the seconds that importing it takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def any_requires_grad(values: tuple[Any, ...]) -> bool:
    if not is_dynamo_compiling():
        return _any_requires_grad(*values)
    return any([isinstance(value, Tensor) and value.requires_grad for value in values])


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


def call_into(op: Op, out: Tensor, out_dtype: object, arguments: tuple[Any, ...]) -> Tensor:
    """Like `call`, with the caller's tensor for the result."""
    if not isinstance(out, Tensor):
        raise TypeError(f"out has type {type(out).__name__}, but must be a tensor or None")
    if out_dtype is not None and out_dtype != out.dtype:
        raise TypeError(f"out_dtype is {out_dtype}, but out has dtype {out.dtype}; leave one out")
    if out.requires_grad and out.is_leaf and is_grad_enabled():
        raise ValueError("out is a leaf that requires grad; write to it under torch.no_grad()")
    run_raw(op.write, out, *arguments)
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(out)  # a graph that saved the old values must know
    if is_grad_enabled() and any_requires_grad((out, *arguments)):
        return out.copy_(without_backward(out.detach(), (out, *arguments)))
    return out
