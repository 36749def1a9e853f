"""Carries values between a checkpoint's layers and a model's matrices, in both directions."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._quantize.packed import Packed
from ..._quantize.quantized import dequantize
from .. import matrices
from .files import Reader, stacked
from .plan import Source, Transfer
from .scheme import Plain


class Batch(NamedTuple):
    """Layers that are alike, with their tensors stacked, so that they are decoded at once."""

    sources: list[Source]
    tensors: dict[str, Tensor]
    small: dict[str, Tensor]  # copies of all that cannot be rebuilt, as on disk and stacked


def _as_expected(stack: Tensor, source: Source, shape: tuple[int, ...] | None) -> Tensor:
    if shape is None:
        return stack
    if stack[0].numel() == 1:  # one may serve a whole stack of experts
        return stack.reshape(-1, *shape).expand(len(stack) * source.shape[0], *shape)
    if source.is_transposed and len(shape) == 2:
        return stack.reshape(-1, *shape[::-1]).mT
    return stack.reshape(-1, *shape)


def fetch(transfer: Transfer, read: Reader, device: Any) -> list[Batch]:
    first, *others = transfer.sources
    are_alike = all(
        (each.scheme, each.layer.headers) == (first.scheme, first.layer.headers) for each in others
    )
    batches = []
    for sources in [transfer.sources] if are_alike else [[each] for each in transfer.sources]:
        layer, scheme, shape, _ = sources[0]
        expected, tensors, small = scheme.expected(*shape[1:]), {}, {}
        for name in layer.keys.keys() - {"bias"}:
            keys, wanted = [each.layer.keys[name] for each in sources], expected.get(name)
            stack = read(keys, device if name in scheme.rebuilt() else "cpu")
            if name not in scheme.rebuilt():
                small[name] = stack.clone()
            if wanted and (wanted.is_required or wanted.dtypes):
                tensors[name] = _as_expected(stack, sources[0], wanted.shape)
            elif scheme.contradicts(name, stack):
                raise ValueError(f"{layer.keys[name]} is not zero, but the config says symmetric")
        batches.append(Batch(sources, tensors, small))
    return batches


def small_tensors(batches: list[Batch]) -> dict[str, Tensor]:
    return {
        source.layer.keys[name]: tensor
        for batch in batches
        for name, stack in batch.small.items()
        for source, tensor in zip(batch.sources, stack.unbind())
    }


def _decoded(batch: Batch) -> Any:
    layer, scheme, (_, rows, depth), _ = batch.sources[0]
    if isinstance(scheme, Plain):
        return batch.tensors["weight"]
    try:
        return scheme.decode(batch.tensors, rows, depth)
    except (TypeError, ValueError) as error:
        others = " or a layer that is stacked with it" * (len(batch.sources) > 1)
        raise ValueError(f"in {layer.label}{others}: {error}") from None


def _alternating(rows: int) -> Tensor:
    return torch.arange(rows).view(2, -1).t().flatten()


def _cut(whole: Any, heights: Sequence[int], select: Callable[..., Any]) -> list[Any]:
    if len(heights) == 1:
        return [whole]
    return [select(whole, -2, rows) for rows in torch.arange(sum(heights)).split(list(heights))]


def select_plain(values: Tensor, axis: int, rows: Tensor) -> Tensor:
    return values.index_select(axis, rows.to(values.device))


def _for_targets(transfer: Transfer, whole: Any, select: Callable[..., Any]) -> list[Any]:
    heights = [target.shape[1] for target in transfer.targets]
    if transfer.interleaves:
        whole = select(whole, -2, _alternating(heights[0]))
    return _cut(whole, heights, select)


def quantised_matrices(transfer: Transfer, batches: list[Batch]) -> list[Packed]:
    """One for each target. It empties `batches`, to free each as soon as it can."""
    count = transfer.targets[0].shape[0]
    parts = [_decoded(batches.pop(0)) for _ in range(len(batches))]
    try:
        whole = matrices.regrouped(matrices.joined(parts, 0 if count > 1 else 1), count)
    except ValueError as error:
        raise ValueError(f"{transfer.sources[0].layer.label} and its fellows: {error}") from None
    return _for_targets(transfer, whole, matrices.selected)


def _from_rows(transfer: Transfer, rows: list[Tensor]) -> list[Tensor]:
    whole = rows[0] if len(rows) == 1 else torch.cat([part.flatten(0, 1) for part in rows])
    whole = whole.reshape(transfer.targets[0].shape[0], -1, whole.shape[-1])
    return _for_targets(transfer, whole, select_plain)


def plain_matrices(transfer: Transfer, batches: list[Batch], dtype: torch.dtype) -> list[Tensor]:
    parts = (_decoded(batches.pop(0)) for _ in range(len(batches)))
    values = [dequantize(p, dtype) if isinstance(p, Packed) else p for p in parts]
    return _from_rows(transfer, [v if len(values) == 1 else v.to(dtype) for v in values])


def biases(transfer: Transfer, read: Reader) -> list[Tensor]:
    """One for each target, as `[P, N]`."""
    parts = [
        read([layer.keys["bias"]], "cpu").float()
        if "bias" in layer.keys
        else torch.zeros(shape[:2])
        for layer, _, shape, _ in transfer.sources
    ]
    return [bias[..., 0] for bias in _from_rows(transfer, [p.reshape(1, -1, 1) for p in parts])]


def input_scale(batches: list[Batch]) -> Tensor | None:
    """Layers that run as one take the largest of their scales."""
    scales = [batch.sources[0].scheme.input_scale(batch.tensors) for batch in batches]
    found = [scale.float().amax() for scale in scales if scale is not None]
    return torch.stack(found).amax() if found else None


def _for_sources(transfer: Transfer, whole: Any, select: Callable[..., Any]) -> list[Any]:
    """Undoes `_for_targets` and the joining before it. Each result is one matrix."""
    count, rows, _ = whole.shape
    if transfer.interleaves:
        whole = select(whole, -2, _alternating(rows).argsort())
    heights = [source.shape[1] for source in transfer.sources for _ in range(source.shape[0])]
    stack = [select(whole, -3, torch.tensor([index])) for index in range(count)]
    return [part for each in stack for part in _cut(each, heights[: len(heights) // count], select)]


def _as_on_disk(pieces: list[Tensor], source: Source, name: str) -> Tensor:
    pieces = [piece.t() if source.is_transposed else piece for piece in pieces]
    stack = stacked([piece.contiguous() for piece in pieces], "cpu")
    if name not in source.layer.headers:
        return stack[0].clone()
    shape, dtype = source.layer.headers[name]
    if stack.itemsize == 1:  # bitsandbytes may store its bytes as another type
        stack = stack.flatten().view(dtype)
    return stack.flatten()[: math.prod(shape)].reshape(shape).to(dtype, copy=True)


def written(
    transfer: Transfer, weights: Sequence[Packed], kept: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """The layers' tensors for these matrices, one for each target."""
    pieces = iter(_for_sources(transfer, matrices.joined(weights, 1), matrices.selected))
    state: dict[str, Tensor] = {}
    for source in transfer.sources:
        keys = source.layer.keys
        own = {name: kept[key] for name, key in keys.items() if key in kept}
        encoded = [source.scheme.encode(next(pieces), own) for _ in range(source.shape[0])]
        state |= {keys[name]: tensor.clone() for name, tensor in own.items()}
        for name in encoded[0]:
            state[keys[name]] = _as_on_disk([each[name] for each in encoded], source, name)
    return state


def written_biases(transfer: Transfer, given: Sequence[Tensor]) -> dict[str, Tensor]:
    whole = torch.cat([bias.reshape(transfer.targets[0].shape[0], -1, 1) for bias in given], 1)
    pieces, state = iter(_for_sources(transfer, whole, select_plain)), {}
    for layer, _, shape, _ in transfer.sources:
        bias = torch.cat([next(pieces) for _ in range(shape[0])])[..., 0].cpu()
        state[layer.key_for("bias")] = bias if layer.is_stack else bias[0]
    return state
