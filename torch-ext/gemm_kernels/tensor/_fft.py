"""Fourier transforms, through cuFFT."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._base import modes
from .._base.op import Op
from ._shared import axes_of, function_in, ints, mode_of, named, require_dim, require_tensor, run

# The codes are those of gemm_kernels/libraries.h.
_FORWARD, _INVERSE, _OF_REALS, _TO_REALS = range(4)
# The power of the length that divides a forward transform. The inverse gets the rest.
_POWERS = {None: 0.0, "backward": 0.0, "ortho": 0.5, "forward": 1.0}
_COMPLEX = {torch.float32: torch.complex64, torch.float64: torch.complex128}
_REAL = {pair: part for part, pair in _COMPLEX.items()}

_ODD = modes.switch(0)  # the length of the reals that come out


def _transformed(input: Tensor, mode: int, *_: object) -> Tensor:
    shape = list(input.shape)
    if function_in(mode) == _OF_REALS:
        shape[-1:] = shape[-1] // 2 + 1, 2
    elif function_in(mode) == _TO_REALS:
        shape[-2:] = [2 * (shape[-2] - 1) + bool(mode & _ODD)]
    return input.new_empty(size=shape)


_FFT = Op("fft", _transformed)


def _resized(input: Tensor, dims: Sequence[int], sizes: Sequence[int]) -> Tensor:
    """Cut, or padded with zeros."""
    for dim, size in zip(dims, sizes):
        if size < input.shape[dim]:
            input = input.narrow(dim, 0, size)
        elif size > input.shape[dim]:
            zeros = [*input.shape[:dim], size - input.shape[dim], *input.shape[dim + 1 :]]
            input = torch.cat([input, input.new_zeros(zeros)], dim)
    return input


def _for_the_core(tensor: Tensor, dims: list[int]) -> Tensor:
    """A view with those axes last, and complex numbers as pairs."""
    if not tensor.is_complex():
        return tensor.movedim(dims, list(range(-len(dims), 0)))
    return torch.view_as_real(tensor).movedim(dims, list(range(-len(dims) - 1, -1)))


def _require_form(out: Tensor, shape: list[int], dtype: torch.dtype) -> None:
    require_tensor("out", out)
    if out.dtype != dtype:
        raise TypeError(f"out has dtype {out.dtype}, but must have {dtype}")
    if list(out.shape) != shape:
        raise ValueError(f"out has shape {list(out.shape)}, but must have {shape}")


def _transform(
    code: int,
    input: Tensor,
    s: Sequence[int] | None,
    dim: Sequence[int] | None,
    norm: str | None,
    out: Tensor | None,
) -> Tensor:
    require_tensor("input", input)
    real = input.dtype if code == _OF_REALS else _REAL.get(input.dtype, input.dtype)
    if real not in _COMPLEX:
        others = "" if code == _OF_REALS else ", complex64 or complex128"
        raise TypeError(f"input has dtype {input.dtype}, but must be float32 or float64{others}")
    if dim is None:
        dim = list(range(-len(s), 0) if isinstance(s, (list, tuple)) else range(input.dim()))
    axes_of(input, dim)
    dims = [each % max(input.dim(), 1) for each in ([dim] if isinstance(dim, int) else dim)]
    if not 1 <= len(dims) <= min(input.dim(), 3):
        raise ValueError(f"dim is {dim}, but must name 1 to 3 of input's {input.dim()} axes")

    sizes = [input.shape[each] for each in dims]
    if code == _TO_REALS:
        sizes[-1] = 2 * (sizes[-1] - 1)
    if s is not None:
        sizes = [old if new == -1 else new for old, new in zip(sizes, ints("s", s, len(dims)))]
    if min(sizes) < 1:
        raise ValueError(f"the transform's lengths (n or s) are {sizes}, but must be positive")
    halved = [*sizes[:-1], sizes[-1] // 2 + 1]
    input = _resized(input, dims, halved if code == _TO_REALS else sizes)
    if code != _OF_REALS:
        input = input.to(_COMPLEX[real])

    is_compiled = torch.compiler.is_compiling()
    if not is_compiled:  # the compiler resolves these itself
        input = input.resolve_conj().resolve_neg()
    power = modes.choose("norm", norm, _POWERS)
    scale = math.prod(sizes) ** (power - 1 if code in (_INVERSE, _TO_REALS) else -power)
    mode = mode_of(code) | (_ODD if sizes[-1] % 2 else 0)
    arguments = _for_the_core(input, dims), mode, len(dims), scale

    if out is not None:
        shape = list(input.shape)
        for each, size in zip(dims, halved if code == _OF_REALS else sizes):
            shape[each] = size
        _require_form(out, shape, real if code == _TO_REALS else _COMPLEX[real])
        # The compiler cannot write through a view of another type.
        if not (is_compiled or out.is_conj() or out.is_neg()):
            run(_FFT, arguments, _for_the_core(out, dims))
            return out
    result = run(_FFT, arguments, None)
    result = result if code == _TO_REALS else torch.view_as_complex(result)
    result = result.movedim(list(range(-len(dims), 0)), dims)
    return result if out is None else out.copy_(result)


def _pair(name: str, code: int) -> dict[str, Callable[..., Tensor]]:
    def along_one(
        input: Tensor,
        n: int | None = None,
        dim: int = -1,
        norm: str | None = None,
        *,
        out: Tensor | None = None,
    ) -> Tensor:
        """As in `torch.fft`."""
        require_dim(dim)
        return _transform(code, input, None if n is None else ints("n", n, 1), [dim], norm, out)

    def along_several(
        input: Tensor,
        s: Sequence[int] | None = None,
        dim: Sequence[int] | None = None,
        norm: str | None = None,
        *,
        out: Tensor | None = None,
    ) -> Tensor:
        """As in `torch.fft`, along up to three axes."""
        return _transform(code, input, s, dim, norm, out)

    return named({name: along_one, name + "n": along_several})


FUNCTIONS = {
    **_pair("fft", _FORWARD),
    **_pair("ifft", _INVERSE),
    **_pair("rfft", _OF_REALS),
    **_pair("irfft", _TO_REALS),
}
