"""Schemes that the importers read: GPTQ's words, their kin, and bitsandbytes' blocks."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..._quantize.importers import from_awq, from_gptq, from_nf4
from ..._quantize.packed import Packed, pack, unpack
from ..._quantize.quantized import block_count, dequantize
from .. import matrices
from .scheme import (
    FLOATS,
    UNUSED,
    Expected,
    Scheme,
    Tensors,
    block_scales,
    count_of,
    in_known_blocks,
)

_WORDS, _INDICES = (torch.int32,), (torch.int32, torch.int64)
_AWQ_OUTPUTS = [0, 2, 4, 6, 1, 3, 5, 7]  # that the nibbles of a word hold
_NF4_BLOCK = 64
_MIDDLES = {4: 0x88, 8: 0x80}  # a byte of the codes that stand for zero


def _as_stack(matrix: Packed, count: int) -> Packed:
    """Of `count` layers whose rows were read as one matrix."""
    matrix = matrices.mapped(matrix, lambda t: t.unflatten(0, (count, -1)), "data", *matrices.TERMS)
    return matrices.mapped(matrix, lambda order: order.repeat(count, 1), "order")


def _one_by_one(count: int, read: Callable[[int], Packed]) -> Packed:
    return matrices.joined([_as_stack(read(index), 1) for index in range(count)], 0)


def _side_by_side(stack: Tensor) -> Tensor:
    """`[P, rows, columns]` as `[rows, P * columns]`."""
    if not stack.is_contiguous():  # a transposed view, as compressed-tensors' tensors are here
        return stack.mT.flatten(0, 1).t()
    return stack.transpose(0, 1).flatten(1)


@functools.lru_cache(8)
def _in_turn(depth: int, size: int, dtype: torch.dtype) -> Tensor:
    return torch.arange(depth, dtype=dtype, device="cpu") // size


def _are_in_turn(groups: Tensor, size: int) -> bool:
    return torch.equal(groups, _in_turn(groups.shape[-1], size, groups.dtype).expand_as(groups))


def _unsigned_codes(matrix: Packed) -> Packed:
    """One matrix, with its columns in their own places."""
    matrix = matrices.as_unsigned(matrix)
    if matrix.order is None:
        return Packed(matrix.data[0], matrix.format)
    return pack(unpack(matrix)[0, :, matrix.order[0].long()], matrix.format)


@dataclass(frozen=True)
class Gptq(Scheme):
    CODES = "qweight"
    bits: int
    group_size: int | None
    has_order: bool = False
    checkpoint_format: str = "gptq_v2"
    quantizer: tuple[str, ...] | None = None

    def expected(self, rows: int, depth: int) -> dict[str, Expected]:
        per_word, groups = 32 // self.bits, count_of(depth, self.group_size)
        return {
            "qweight": Expected(_WORDS, (block_count(depth, per_word), rows)),
            "qzeros": Expected(_WORDS, (groups, block_count(rows, per_word))),
            "scales": Expected(FLOATS, (groups, rows)),
            "g_idx": Expected(_INDICES, (depth,), self.has_order and groups > 1),
        }

    def rebuilt(self) -> tuple[str, ...]:
        return "qweight", "scales"

    def stored_bits(self, dtype: torch.dtype) -> int:
        return self.bits

    def _is_symmetric(self, zeros: Tensor | None) -> bool:
        if zeros is None:
            return True
        less_one = 0x11 if self.bits == 4 else 1
        middle = _MIDDLES[self.bits] - (less_one if self.checkpoint_format == "gptq" else 0)
        return all(int(end) == middle for end in zeros.flatten().view(torch.uint8).aminmax())

    def decode(self, tensors: Tensors, rows: int, depth: int) -> Packed:
        words, scales, zeros = tensors["qweight"], tensors["scales"], tensors.get("qzeros")
        count, groups, per_word = len(words), tensors.get("g_idx"), 32 // self.bits
        if groups is not None and _are_in_turn(groups, self.group_size or depth):
            groups = None
        is_symmetric = self._is_symmetric(zeros)
        if is_symmetric and groups is None and depth % per_word == 0:  # the usual case, made short
            scale = in_known_blocks(scales.mT, rows, depth, (1, self.group_size))
            return matrices.as_signed(words.mT.contiguous().view(torch.uint8), self.bits, scale)
        if zeros is None:
            shape = count, scales.shape[1], 4 * block_count(rows, per_word)
            zeros = words.new_full(shape, _MIDDLES[self.bits], dtype=torch.uint8).view(torch.int32)
        parts = words, zeros.to(words.device), scales

        def read(*layer: Tensor, index: int = 0) -> Packed:
            return from_gptq(
                layer[0],
                layer[1],
                layer[2],
                None if groups is None else groups[index].to(words.device),
                bits=self.bits,
                checkpoint_format=self.checkpoint_format,
                group_size=self.group_size or -1,
                quantizer=self.quantizer,
            )

        if groups is None and rows % per_word == 0:
            matrix = _as_stack(read(*map(_side_by_side, parts)), count)
        else:
            matrix = _one_by_one(count, lambda i: read(*(part[i] for part in parts), index=i))
        if is_symmetric:
            assert matrix.scale is not None
            signed = matrices.as_signed(matrix.data, self.bits, matrix.scale)
            matrix = replace(signed, order=matrix.order)
        is_padded = matrix.shape[-1] > depth
        return matrices.selected(matrix, -1, torch.arange(depth)) if is_padded else matrix

    def encode(self, matrix: Packed, kept: Tensors) -> dict[str, Tensor]:
        data = _unsigned_codes(matrix).data
        words = torch.nn.functional.pad(data, (0, -data.shape[1] % 4)).view(torch.int32)
        scales = block_scales(matrix, (1, self.group_size), kept.get("g_idx"))
        return {"qweight": words.t(), "scales": scales.t()}


@dataclass(frozen=True)
class PackedIntegers(Gptq):
    """compressed-tensors' `pack-quantized`, which is GPTQ's second version transposed."""

    CODES = "weight_packed"
    has_zero_points: bool = False

    def expected(self, rows: int, depth: int) -> dict[str, Expected]:
        words, zeros, scales, groups = super().expected(rows, depth).values()
        words, zeros, scales = (
            each._replace(shape=(each.shape or ())[::-1]) for each in (words, zeros, scales)
        )
        return {
            "weight_packed": words,
            "weight_zero_point": zeros if self.has_zero_points else UNUSED,
            "weight_scale": scales,
            "weight_g_idx": groups,
            "weight_shape": Expected(_INDICES, (2,), False),
        }

    def rebuilt(self) -> tuple[str, ...]:
        return "weight_packed", "weight_scale"

    def contradicts(self, name: str, tensor: Tensor) -> bool:
        if name != "weight_zero_point" or self.has_zero_points:
            return False
        if tensor.dtype == torch.int32:
            return bool((tensor.flatten().view(torch.uint8) != _MIDDLES[self.bits]).any())
        return bool(tensor.any())

    def _groups(self, tensors: Tensors) -> dict[str, Tensor]:
        groups = tensors.get("weight_g_idx")
        return {} if groups is None or (groups == -1).all() else {"g_idx": groups}

    def decode(self, tensors: Tensors, rows: int, depth: int) -> Packed:
        words, scales = tensors["weight_packed"], tensors["weight_scale"]
        for stated in tensors["weight_shape"].tolist() if "weight_shape" in tensors else ():
            if stated != [rows, depth]:
                raise ValueError(f"weight_shape is {stated}, but must be {[rows, depth]}")
        transposed = {"qweight": words.mT, "scales": scales.mT}
        if self.has_zero_points:
            transposed["qzeros"] = tensors["weight_zero_point"].mT
        return super().decode(transposed | self._groups(tensors), rows, depth)

    def encode(self, matrix: Packed, kept: Tensors) -> dict[str, Tensor]:
        words, scales = super().encode(matrix, self._groups(kept)).values()
        return {"weight_packed": words.t(), "weight_scale": scales.t()}


@dataclass(frozen=True)
class Awq(Scheme):
    CODES = "qweight"
    group_size: int | None

    def expected(self, rows: int, depth: int) -> dict[str, Expected]:
        groups = count_of(depth, self.group_size)
        return {
            "qweight": Expected(_WORDS, (depth, rows // 8)),
            "qzeros": Expected(_WORDS, (groups, rows // 8)),
            "scales": Expected(FLOATS, (groups, rows)),
        }

    def rebuilt(self) -> tuple[str, ...]:
        return "qweight", "scales"

    def decode(self, tensors: Tensors, rows: int, depth: int) -> Packed:
        words, zeros, scales = (_side_by_side(tensors[n]) for n in ("qweight", "qzeros", "scales"))
        matrix = from_awq(
            words,
            zeros.to(words.device, non_blocking=True),
            scales,
            group_size=self.group_size or -1,
        )
        return _as_stack(matrix, len(tensors["qweight"]))

    def encode(self, matrix: Packed, kept: Tensors) -> dict[str, Tensor]:
        codes = unpack(matrices.as_unsigned(matrix))[0].t().unflatten(1, (-1, 8))
        words = pack(codes[..., _AWQ_OUTPUTS].flatten(1), "uint4").data.view(torch.int32)
        return {"qweight": words, "scales": block_scales(matrix, (1, self.group_size)).t()}


@dataclass(frozen=True)
class BitsAndBytes(Scheme):
    format: str
    is_nested: bool

    @property
    def state_name(self) -> str:
        return f"weight.quant_state.bitsandbytes__{self.format}"

    def expected(self, rows: int, depth: int) -> dict[str, Expected]:
        """The importer checks the sizes, against those in the state."""
        nested = ("weight.nested_absmax", "weight.nested_quant_map") if self.is_nested else ()
        return {
            "weight": Expected(None, None),
            "weight.absmax": Expected((torch.uint8 if self.is_nested else torch.float32,), None),
            "weight.quant_map": Expected((torch.float32,), (16,)),
            self.state_name: Expected((torch.uint8,), None),
            **dict.fromkeys(nested, Expected((torch.float32,), None)),
        }

    def rebuilt(self) -> tuple[str, ...]:
        return ("weight",) if self.is_nested else ("weight", "weight.absmax")

    def decode(self, tensors: Tensors, rows: int, depth: int) -> Packed:
        def read(index: int) -> Packed:
            weight = tensors["weight"][index]
            scales = {
                name.removeprefix("weight."): stack[index].to(weight.device)
                for name, stack in tensors.items()
                if "absmax" in name or "nested" in name
            }
            matrix = from_nf4(weight, quant_state=tensors[self.state_name][index], **scales)
            if matrix.shape != (rows, depth):
                raise ValueError(
                    f"{self.state_name} has shape {list(matrix.shape)}, not {[rows, depth]}"
                )
            return matrix

        return _one_by_one(len(tensors["weight"]), read)

    def encode(self, matrix: Packed, kept: Tensors) -> dict[str, Tensor]:
        _, rows, depth = matrix.shape
        data = pack(unpack(matrix).flatten(), self.format).data
        tensors = {"weight": (data >> 4 | data << 4)[:, None]}
        if not self.is_nested:
            assert matrix.scale is not None
            block = json.loads(bytes(kept[self.state_name].tolist()))["blocksize"]
            firsts = torch.arange(0, rows * depth, block, device=data.device)
            side = matrices.side_of(matrix.scale.shape[-1], depth)
            tensors["weight.absmax"] = matrix.scale[0, firsts // depth, firsts % depth // side]
        return tensors

    def companions(self, rows: int, depth: int, dtype: torch.dtype) -> dict[str, Tensor]:
        """The small tensors of a layer that was not read from a checkpoint."""
        state = {
            "quant_type": self.format,
            "blocksize": _NF4_BLOCK,
            "dtype": str(dtype).removeprefix("torch."),
            "shape": [rows, depth],
        }
        return {
            "weight.quant_map": dequantize(pack(torch.arange(16), self.format), torch.float32),
            self.state_name: torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8),
        }
