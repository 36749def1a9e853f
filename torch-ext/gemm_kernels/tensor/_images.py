"""Convolution, its two gradients, and pooling, through cuDNN."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Union

from torch import Tensor

from .._base import modes
from .._base.op import Op
from ._shared import ints, mode_of, named, new_in_order, require_tensor, run

PerAxis = Union[int, Sequence[int]]

# The codes are those of gemm_kernels/libraries.h.
_OUTPUT, _INPUT, _WEIGHT = range(3)
_MAX, _AVERAGE, _AVERAGE_WITHOUT_PADDING = range(3)
_TF32 = modes.switch(0)


def _new_images(like: Tensor, shape: Sequence[int]) -> Tensor:
    """With the channels last, if `like` has them so."""
    if len(shape) == like.dim() > 2 and like.stride(1) == 1 and not like.is_contiguous():
        return new_in_order(like, shape, [0, *range(2, len(shape)), 1])
    return like.new_empty(size=shape)


def _slid(input: Tensor, channels: Sequence[int], *per_axis: Sequence[int]) -> Tensor:
    sizes = [
        max((size + 2 * padding - dilation * (window - 1) - 1) // max(stride, 1) + 1, 0)
        for size, window, stride, padding, dilation in zip(input.shape[2:], *per_axis)
    ]
    return _new_images(input, [*input.shape[:1], *channels, *sizes])


def _convolved(input: Tensor, weight: Tensor, _: Any, __: int, *settings: Any) -> Tensor:
    return _slid(input, weight.shape[:1], weight.shape[2:], *settings[:3])


def _pooled(input: Tensor, _: int, *per_axis: Sequence[int]) -> Tensor:
    return _slid(input, input.shape[1:2], *per_axis, [1, 1, 1])


_CONVOLVE = Op("convolve", _convolved)
_POOL = Op("pool", _pooled)


def _of_rank(axes: int) -> dict[str, Callable[..., Tensor]]:
    def settings(
        result: int,
        allow_tf32: bool,
        stride: PerAxis,
        padding: PerAxis,
        dilation: PerAxis,
        groups: int,
    ) -> tuple[Any, ...]:
        return (
            mode_of(result) | (_TF32 if allow_tf32 else 0),
            ints("stride", stride, axes),
            ints("padding", padding, axes),
            ints("dilation", dilation, axes),
            *ints("groups", groups, 1),
        )

    def gradient(
        name: str,
        size: Sequence[int],
        other: Tensor,
        grad_output: Tensor,
        how: tuple[Any, ...],
        out: Tensor | None,
    ) -> Tensor:
        require_tensor("grad_output", grad_output)
        shape = ints(name, size, axes + 2)
        if out is None:
            out = _new_images(grad_output, shape)
        elif isinstance(out, Tensor) and list(out.shape) != shape:
            raise ValueError(f"{name} is {shape}, but out has shape {list(out.shape)}")
        return run(_CONVOLVE, (other, grad_output, None, *how), out)

    def conv(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        *,
        allow_tf32: bool = False,
        out: Tensor | None = None,
    ) -> Tensor:
        """As in `torch.nn.functional`, with the same bits on every call."""
        how = settings(_OUTPUT, allow_tf32, stride, padding, dilation, groups)
        return run(_CONVOLVE, (input, weight, bias, *how), out)

    def conv_input(
        input_size: Sequence[int],
        weight: Tensor,
        grad_output: Tensor,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        *,
        allow_tf32: bool = False,
        out: Tensor | None = None,
    ) -> Tensor:
        """The gradient of a convolution's input, as in `torch.nn.grad`."""
        how = settings(_INPUT, allow_tf32, stride, padding, dilation, groups)
        return gradient("input_size", input_size, weight, grad_output, how, out)

    def conv_weight(
        input: Tensor,
        weight_size: Sequence[int],
        grad_output: Tensor,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        *,
        allow_tf32: bool = False,
        out: Tensor | None = None,
    ) -> Tensor:
        """The gradient of a convolution's weight, as in `torch.nn.grad`."""
        how = settings(_WEIGHT, allow_tf32, stride, padding, dilation, groups)
        return gradient("weight_size", weight_size, input, grad_output, how, out)

    def pool(
        kind: int,
        input: Tensor,
        kernel_size: PerAxis,
        stride: PerAxis | None,
        padding: PerAxis,
        out: Tensor | None,
    ) -> Tensor:
        window = ints("kernel_size", kernel_size, axes)
        steps = window if stride is None else ints("stride", stride, axes)
        return run(
            _POOL, (input, mode_of(kind), window, steps, ints("padding", padding, axes)), out
        )

    def max_pool(
        input: Tensor,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        *,
        out: Tensor | None = None,
    ) -> Tensor:
        """The largest value of each window."""
        return pool(_MAX, input, kernel_size, stride, padding, out)

    def avg_pool(
        input: Tensor,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        *,
        count_include_pad: bool = True,
        out: Tensor | None = None,
    ) -> Tensor:
        """The mean of each window."""
        kind = _AVERAGE if count_include_pad else _AVERAGE_WITHOUT_PADDING
        return pool(kind, input, kernel_size, stride, padding, out)

    return named(
        {
            f"conv{axes}d": conv,
            f"conv{axes}d_input": conv_input,
            f"conv{axes}d_weight": conv_weight,
            f"max_pool{axes}d": max_pool,
            f"avg_pool{axes}d": avg_pool,
        }
    )


FUNCTIONS = {**_of_rank(1), **_of_rank(2), **_of_rank(3)}
