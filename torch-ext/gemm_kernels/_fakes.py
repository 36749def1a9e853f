"""What torch.compile needs to know of each op: the results that torch_binding.cpp makes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._base import modes
from ._ops import add_op_namespace_prefix, ops
from ._quantize import custom  # noqa: F401, since _custom defines ops too
from ._quantize.packed import shape_in_elements
from ._quantize.quantized import block_count

_DTYPES = {code: dtype for dtype, code in modes.OUT_TYPES.items()}


def _result(model: Tensor, mode: int, last: list[int] | torch.Size) -> Tensor:
    default = model.dtype if model.dtype in modes.PLAIN_TYPES else torch.bfloat16
    dtype = _DTYPES[mode & modes.TYPE_MASK] or default
    return model.new_empty((*model.shape[:-1], *last), dtype=dtype)


def _shape(data: Tensor, mode: int, packing_shift: int) -> list[int]:
    return shape_in_elements(data, mode >> packing_shift & 0xFF)


def _product(a: Tensor, scales: tuple[Any, Any], mode: int, last: list[int]) -> Tensor:
    exact = not a.is_floating_point() and all(scale is None for scale in scales)
    dtype = torch.int32 if exact and not mode & modes.TYPE_MASK else _result(a, mode, []).dtype
    return a.new_empty((*_shape(a, mode, modes.FIRST_PACKING)[:-1], *last), dtype=dtype)


def _blocks_along(size: int, block: int) -> int:
    return block_count(size, block) if block > 0 else int(bool(size > 0))


def _quantize(x: Tensor, mode: int, block_rows: int, block_cols: int) -> tuple[Tensor, Tensor]:
    rows = [*x.shape[:-2], *[_blocks_along(size, block_rows) for size in x.shape[-2:-1]]]
    cols = [_blocks_along(size, block_cols) for size in x.shape[-1:]]
    if block_rows == 1 and rows and cols[0] > 1:
        scale = torch.empty_permuted(
            rows + cols, (len(rows), *range(len(rows))), dtype=torch.float32, device=x.device
        )
    else:
        scale = x.new_empty(rows + cols, dtype=torch.float32)
    return _result(x, mode, x.shape[-1:]), scale


def _quantize_transposed(
    x: Tensor, mode: int, block_rows: int, offsets: Tensor | None
) -> tuple[Tensor, ...]:
    *batches, rows, cols = x.shape
    groups = 0 if offsets is None else offsets.shape[0]
    blocks = _blocks_along(rows, 128) if offsets is None else rows // 128 + groups + 1
    transposed = _quantize(x.new_empty((*batches, cols, 128 * blocks)), mode, block_rows, 128)
    straight = _quantize(x if mode & modes.VARIANT else x.new_empty(0), mode, 1, 128)
    return (*transposed, *straight, x.new_empty(groups, dtype=torch.int32))


def _quantize_gated(gate: Tensor, mode: int, block_cols: int, *_: Any) -> tuple[Tensor, Tensor]:
    return _quantize(gate, mode, 1, block_cols)


def _quantize_norm(
    x: Tensor, mode: int, block_cols: int, residual: Tensor | None, *_: Any
) -> tuple[Tensor, ...]:
    return (*_quantize(x, mode, 1, block_cols), x.new_empty(0 if residual is None else x.shape))


def _dequantize(q: Tensor, q_scale: Tensor | None, mode: int, *_: Any) -> Tensor:
    return q.new_empty(_shape(q, mode, modes.SECOND_PACKING), dtype=_result(q, mode, []).dtype)


def _gemm(a: Tensor, a_scale: Any, b: Tensor, b_scale: Any, mode: int, *_: Any) -> Tensor:
    return _product(a, (a_scale, b_scale), mode, _shape(b, mode, modes.SECOND_PACKING)[:1])


def _linear(x: Tensor, weight: Tensor, weight_scale: Any, mode: int, *_: Any) -> Tensor:
    return _result(x, mode, _shape(weight, mode, modes.SECOND_PACKING)[:1])


def _batched_gemm(a: Tensor, a_scale: Any, b: Tensor, b_scale: Any, mode: int) -> Tensor:
    shape, dtype = (*a.shape[:2], b.shape[1]), _result(a, mode, []).dtype
    order = (1, 0, 2) if mode & modes.VARIANT else (0, 1, 2)
    return torch.empty_permuted(shape, order, dtype=dtype, device=a.device)


def _grouped_gemm(a: Tensor, a_scale: Any, b: Tensor, b_scale: Any, mode: int, *_: Any) -> Tensor:
    return _product(a, (a_scale, b_scale), mode, _shape(b, mode, modes.SECOND_PACKING)[1:2])


def _k_grouped_gemm(
    a: Tensor, a_scale: Any, b: Tensor, b_scale: Any, mode: int, block_ends: Tensor, c: Any
) -> Tensor:
    return _result(a.expand(block_ends.shape[0], -1, -1), mode, b.shape[:1])


def _route(logits: Tensor, top_k: int, *_: Any) -> tuple[Tensor, Tensor]:
    shape = (*logits.shape[:-1], top_k)
    return logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape, dtype=torch.float32)


def _moe(x: Tensor, *arguments: Any) -> Tensor:
    mode = arguments[6]
    return _result(x, mode, x.shape[-1:])


def _refuse_backward(gradient: Tensor) -> Tensor:
    return gradient.new_empty((), dtype=torch.float32)


def _no_result(*_: Any) -> None:
    return None


_FAKES: dict[str, Callable[..., Any]] = {
    "quantize": _quantize,
    "quantize_transposed": _quantize_transposed,
    "quantize_gated": _quantize_gated,
    "quantize_custom": _quantize_gated,
    "quantize_norm": _quantize_norm,
    "dequantize": _dequantize,
    "gemm": _gemm,
    "gemm_fused": _gemm,
    "gemm_out": _no_result,
    "linear": _linear,
    "batched_gemm": _batched_gemm,
    "grouped_gemm": _grouped_gemm,
    "grouped_gemm_out": _no_result,
    "grouped_gemm_in_runs": _no_result,
    "k_grouped_gemm": _k_grouped_gemm,
    "k_grouped_gemm_in_series": _no_result,
    "route": _route,
    "moe": _moe,
    "moe_custom": _moe,
    "refuse_backward": _refuse_backward,
}


def _on_one_device(name: str, fake: Callable[..., Any]) -> Callable[..., Any]:
    """One meta tensor sends a whole call here, where it must not make a real, unwritten result."""
    names = [argument.name for argument in getattr(ops, name).default._schema.arguments]

    def checked(*arguments: Any) -> Any:
        given = [(key, value) for key, value in zip(names, arguments) if isinstance(value, Tensor)]
        first_key, first = given[0]
        for key, tensor in given:
            if tensor.device != first.device:
                raise ValueError(
                    f"{key} is on {tensor.device}, but {first_key} is on {first.device}; "
                    "put all tensors on one device"
                )
        return fake(*arguments)

    return checked


def _register(name: str, fake: Callable[..., Any]) -> None:
    qualified = add_op_namespace_prefix(name)
    # One binary may be imported under two module names.
    if torch._C._dispatch_has_kernel_for_dispatch_key(qualified, "Meta"):
        return
    torch.library.register_fake(qualified, _on_one_device(name, fake))
    # Skips torch's slow default, which only warns in a backward pass; _calls.py raises.
    torch.library.impl(qualified, "Autograd", torch.library.fallthrough_kernel)


for _name, _fake in _FAKES.items():
    _register(_name, _fake)
