"""Turns the tensors of other libraries' checkpoints into `Packed` weights, without loss."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._base import modes
from .._base.transforms import refuse_hidden_derivatives
from .nibbles import along_k_from_awq, columns_of, rows_from_high_first
from .packed import BLOCKS, Packed, column_major, group_of_each_block, require_tensor, unpack

_FLOATS = tuple(modes.PLAIN_TYPES)
_ZERO_OFFSETS: modes.Codes = {"gptq": 1, "gptq_v2": 0}
_BORROWS = {"gptqmodel": True, "autogptq": False, "autoround": False}
_GPTQ_FORMATS = {4: "uint4", 8: "uint8"}


def _require_shape(name: str, tensor: Tensor, form: str, shape: list[int]) -> None:
    if list(tensor.shape) != shape:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but must be {form} = {shape}")


def _require_one_device(**tensors: Tensor | None) -> None:
    (first_name, first), *others = [(key, one) for key, one in tensors.items() if one is not None]
    for name, tensor in others:
        if tensor.device != first.device:
            raise ValueError(
                f"{name} is on {tensor.device}, but {first_name} is on {first.device}; "
                "put all tensors on one device"
            )


def _bytes_of(tensor: Tensor) -> Tensor:
    """Little-endian, so the nibbles of a word keep their order."""
    rows = tensor.detach().contiguous().flatten().view(torch.uint8)
    return rows.view(*tensor.shape[:-1], tensor.shape[-1] * tensor.itemsize)


def _codes_of(words: Tensor, bits: int) -> Tensor:
    return unpack(Packed(_bytes_of(words), _GPTQ_FORMATS[bits]))


def _even_groups(depth: int, scales: Tensor, group_size: int | None) -> Tensor | None:
    """Each column's group, or None if the groups are blocks as they are.

    The shapes do not tell the size of groups whose last one is partial.
    """
    count = len(scales)
    if group_size is None:
        size = depth // max(count, 1)
        if size * count != depth or (count > 1 and size & (size - 1) != 0):
            raise ValueError(
                f"scales has {count} groups for K = {depth}, which does not tell their size; "
                "pass group_size"
            )
    elif group_size == -1:
        size = depth
    else:
        modes.require_count("group_size", group_size)
        size = group_size
    size = max(size, 1)
    _require_shape("scales", scales, "[groups, N]", [-(-depth // size), scales.shape[1]])
    if size in BLOCKS or size >= depth:
        return None
    return torch.arange(depth, device=scales.device) // size


def _require_words(qweight: Any, qzeros: Any, scales: Any, form: str, per_word: int = 8) -> None:
    require_tensor("qweight", qweight, (torch.int32,))
    require_tensor("qzeros", qzeros, (torch.int32,))
    require_tensor("scales", scales, _FLOATS)
    _require_one_device(qweight=qweight, qzeros=qzeros, scales=scales)
    for name, tensor, wanted in (("qweight", qweight, form), ("scales", scales, "[groups, N]")):
        if tensor.dim() != 2:
            raise ValueError(f"{name} has shape {list(tensor.shape)}, but must be {wanted}")
    words = -(-scales.shape[1] // per_word)
    _require_shape("qzeros", qzeros, f"[groups, N / {per_word}]", [len(scales), words])


def _with_groups(
    codes: Packed, scales: Tensor, zero_points: Tensor, groups: Tensor | None
) -> Packed:
    """`scales` and `zero_points` are [groups, N], and `groups` names each stored column's."""
    refuse_hidden_derivatives((scales,))
    blocks = slice(None) if groups is None else group_of_each_block(groups)
    scale, zero_point = (
        part.detach()[blocks].clone(memory_format=torch.contiguous_format).t()
        for part in (scales, zero_points)
    )
    return replace(codes, scale=scale, zero_point=zero_point)


def _borrows(quantizer: Any) -> bool | None:
    """Whether the offset was subtracted from whole words. None if `quantizer` does not tell."""
    entries = [] if quantizer is None else [quantizer] if isinstance(quantizer, str) else quantizer
    if not isinstance(entries, (list, tuple)) or not all(isinstance(one, str) for one in entries):
        raise TypeError(f"quantizer is {quantizer!r}, but must be a string, a list of them or None")
    names = [entry.split(":")[0].lower().replace("_", "").replace("-", "") for entry in entries]
    answers = {_BORROWS[name] for name in names if name in _BORROWS}
    return answers.pop() if len(answers) == 1 else None


def _gptq_zero_points(qzeros: Tensor, rows: int, bits: int, offset: int, quantizer: Any) -> Tensor:
    borrows = _borrows(quantizer)
    mask = (1 << bits) - 1
    by_code = (_codes_of(qzeros, bits)[:, :rows] + offset) & mask
    if borrows is False or not offset:
        return by_code
    by_word = _codes_of((qzeros.long() + offset * (0xFFFFFFFF // mask)).int(), bits)[:, :rows]
    if borrows is None and not torch.equal(by_code, by_word):
        raise ValueError(
            "qzeros holds zero points of 0, beside which GPTQModel and AutoGPTQ store different "
            f"values, and quantizer is {quantizer!r}; pass the quantisation config's "
            "meta['quantizer'], or 'gptqmodel' or 'auto_gptq'"
        )
    return by_word


def from_gptq(
    qweight: Tensor,
    qzeros: Tensor,
    scales: Tensor,
    g_idx: Tensor | None = None,
    *,
    bits: int = 4,
    checkpoint_format: str = "gptq",
    group_size: int | None = None,
    quantizer: str | Sequence[str] | None = None,
) -> Packed:
    """A GPTQ layer of 4 or 8 `bits` as `[N, K]`, from `qweight` `[K * bits / 32, N]` and the rest.

    `checkpoint_format` is that of the quantisation config: `"gptq"` stores each zero point less
    one, and `"gptq_v2"` as it is. `quantizer` is the config's `meta["quantizer"]`, and is needed if
    a `"gptq"` layer has zero points of 0. With activation order, `g_idx` is needed. Without it,
    `group_size` is, unless it is the whole row or a power of two that divides K.
    """
    offset = modes.choose("checkpoint_format", checkpoint_format, _ZERO_OFFSETS)
    format, per_word = modes.choose("bits", bits, _GPTQ_FORMATS), 32 // bits
    _require_words(qweight, qzeros, scales, f"[K / {per_word}, N]", per_word)
    depth, rows = per_word * len(qweight), qweight.shape[1]
    _require_shape("scales", scales, "[groups, N]", [len(scales), rows])
    zero_points = _gptq_zero_points(qzeros, rows, bits, offset, quantizer)
    codes = Packed(_bytes_of(qweight.t()), format)
    if g_idx is None:
        return _with_groups(codes, scales, zero_points, _even_groups(depth, scales, group_size))

    require_tensor("g_idx", g_idx, (torch.int32, torch.int64))
    _require_one_device(qweight=qweight, g_idx=g_idx)
    _require_shape("g_idx", g_idx, "[K]", [depth])
    if ((g_idx < 0) | (g_idx >= len(scales))).any():
        raise ValueError(
            f"g_idx runs from {int(g_idx.min())} to {int(g_idx.max())}, "
            f"but scales has {len(scales)} groups"
        )
    groups, sources = g_idx.sort(stable=True)
    if not torch.equal(groups, g_idx):  # sorted, the columns of a group form blocks again
        data = columns_of(codes.data, sources) if bits == 4 else codes.data.index_select(1, sources)
        codes = replace(codes, data=data, order=sources.argsort().int())
    return _with_groups(codes, scales, zero_points, groups)


def from_awq(
    qweight: Tensor, qzeros: Tensor, scales: Tensor, *, group_size: int | None = None
) -> Packed:
    """A 4-bit AWQ layer as `[N, K]`, from `qweight` `[K, N / 8]` in the `"gemm"` version."""
    _require_words(qweight, qzeros, scales, "[K, N / 8]")
    _require_shape("scales", scales, "[groups, N]", [len(scales), 8 * qweight.shape[1]])
    groups = _even_groups(len(qweight), scales, group_size)
    codes = Packed(along_k_from_awq(qweight), "uint4", padding=len(qweight) % 2)
    by_nibble = _codes_of(qzeros, 4).view(len(qzeros), qzeros.shape[1], 2, 4)
    return _with_groups(codes, scales, by_nibble.mT.flatten(1), groups)


def _read_quant_state(quant_state: Tensor, nested: bool) -> dict[str, Any]:
    require_tensor("quant_state", quant_state, (torch.uint8,))
    try:
        state = dict(json.loads(bytes(quant_state.tolist())))
    except (TypeError, ValueError) as error:
        raise ValueError(f"quant_state must hold a JSON object, and does not: {error}") from None
    if (kind := state.get("quant_type")) not in ("nf4", "fp4"):
        raise ValueError(f"quant_state has quant_type {kind!r}, not 'nf4' or 'fp4'")
    shape = state.get("shape")
    if not isinstance(shape, list) or len(shape) != 2:
        raise ValueError(f"quant_state has shape {shape}, but it must be [N, K]")
    if nested != ("nested_offset" in state):
        raise ValueError(
            "nested_absmax and nested_quant_map go with nested scales only, and quant_state has "
            + ("none" if nested else "them; pass both")
        )
    for size in shape:
        modes.require_count("a size in quant_state", size, least=0)
    for key in ("blocksize", "nested_blocksize")[: 1 + nested]:
        modes.require_count(f"quant_state's {key}", state.get(key))
    return state


def _unnested(absmax: Tensor, scales: Any, levels: Any, state: dict[str, Any]) -> Tensor:
    block = state["nested_blocksize"]
    require_tensor("nested_absmax", scales, (torch.float32,))
    require_tensor("nested_quant_map", levels, (torch.float32,))
    _require_one_device(absmax=absmax, nested_absmax=scales, nested_quant_map=levels)
    _require_shape("nested_absmax", scales, "[blocks of absmax]", [-(-len(absmax) // block)])
    _require_shape("nested_quant_map", levels, "[codes]", [256])
    centred = levels[absmax.int()] * scales.repeat_interleave(block)[: len(absmax)]
    result: Tensor = centred + modes.as_float("nested_offset", state["nested_offset"])
    return result


def from_nf4(
    weight: Tensor,
    absmax: Tensor,
    quant_state: Tensor,
    *,
    nested_absmax: Tensor | None = None,
    nested_quant_map: Tensor | None = None,
) -> Packed:
    """A bitsandbytes layer as `[N, K]`, in NF4 or FP4, whichever `quant_state` names.

    The arguments are the checkpoint's `weight`, `weight.absmax`,
    `weight.quant_state.bitsandbytes__nf4` or `__fp4` and, for nested scales, the two so named.
    """
    nested = nested_absmax is not None or nested_quant_map is not None
    state = _read_quant_state(quant_state, nested)
    (rows, depth), block = state["shape"], state["blocksize"]
    require_tensor("weight", weight)
    require_tensor("absmax", absmax, (torch.uint8,) if nested else (torch.float32,))
    _require_one_device(weight=weight, absmax=absmax)
    _require_shape("absmax", absmax, "[blocks]", [-(-rows * depth // block)])
    data = _bytes_of(weight.flatten())
    if len(data) != (rows * depth + 1) // 2:
        raise ValueError(f"weight has {len(data)} bytes, but quant_state has shape {[rows, depth]}")
    if nested:
        absmax = _unnested(absmax, nested_absmax, nested_quant_map, state)

    refuse_hidden_derivatives((absmax,))

    # Blocks run on from one row into the next, so a scale serves only what they all share.
    run = math.gcd(depth, block, 128)
    run = run if run >= min(BLOCKS) else 1
    scale = absmax.detach()[:, None].expand(-1, block // run).flatten()[: rows * depth // run]
    scale = scale.view(rows, depth // run)
    return Packed(
        rows_from_high_first(data, rows, depth),
        state["quant_type"],
        column_major(scale) if run > 1 else scale,
        padding=depth % 2,
    )


def from_mxfp4(blocks: Tensor, scales: Tensor) -> Packed:
    """MXFP4 weights as `[..., N, K]`, from `blocks` `[..., N, K / 32, 16]`, as gpt-oss has them."""
    require_tensor("blocks", blocks, (torch.uint8,))
    require_tensor("scales", scales, (torch.uint8, torch.float8_e8m0fnu))
    _require_one_device(blocks=blocks, scales=scales)
    if blocks.dim() < 3 or blocks.shape[-1] != 16:
        raise ValueError(f"blocks has shape {list(blocks.shape)}, but must be [..., N, K / 32, 16]")
    _require_shape("scales", scales, "[..., N, K / 32]", list(blocks.shape[:-1]))
    return Packed(blocks.flatten(-2), "mxfp4", scales.view(torch.float8_e8m0fnu))
