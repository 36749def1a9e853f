"""Schemes whose elements lie along K as ours do: bytes, and pairs of 4-bit floats."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ..._quantize.packed import Packed, pack, unpack
from .. import matrices
from .scheme import FLOATS, UNUSED, Expected, Scheme, Tensors, block_scales, count_of
from .scheme import in_known_blocks as known

_E4M3, _E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
_EXPONENTS = (torch.uint8, _E8M0)
_ONE_FLOAT = Expected(FLOATS, ())


@dataclass(frozen=True)
class Bytes(Scheme):
    """FP8, or integers of 8 or 4 bits, one to a byte."""

    format: str
    block: tuple[int | None, int | None]
    inputs: str | None  # "dynamic", "static", or None if they stay in 16 bits
    scale_name: str = "weight_scale"
    input_scale_name: str = "input_scale"
    has_zero_points: bool = False

    def expected(self, rows: int, depth: int) -> dict[str, Expected]:
        grid = count_of(rows, self.block[0]), count_of(depth, self.block[1])
        is_float = self.format == "e4m3"
        return {
            "weight": Expected((_E4M3 if is_float else torch.int8,), (rows, depth)),
            self.scale_name: Expected((*FLOATS, *_EXPONENTS) if is_float else FLOATS, grid),
            "weight_zero_point": Expected((torch.int8,), grid) if self.has_zero_points else UNUSED,
            self.input_scale_name: _ONE_FLOAT if self.inputs == "static" else UNUSED,
        }

    def rebuilt(self) -> tuple[str, ...]:
        return "weight", self.scale_name

    def decode(self, tensors: Tensors, rows: int, depth: int) -> Packed:
        codes, scale = tensors["weight"], tensors[self.scale_name]
        scale = known(scale.view(_E8M0) if scale.itemsize == 1 else scale, rows, depth, self.block)
        if self.format == "int4":
            matrix = pack(codes, "int4", scale=scale)
        else:
            matrix = Packed(codes.view(torch.uint8), self.format, scale)
        if not self.has_zero_points:
            return matrix
        points = known(tensors["weight_zero_point"].to(codes.device), rows, depth, self.block)
        return matrices.mapped(
            matrices.as_unsigned(matrix), lambda own: own + points.view(torch.uint8), "zero_point"
        )

    def encode(self, matrix: Packed, kept: Tensors) -> dict[str, Tensor]:
        codes = unpack(matrix)[0]
        if matrix.zero_point is not None:
            codes = codes - (8 if self.format == "int4" else 128)
        codes = codes.view(_E4M3 if self.format == "e4m3" else torch.int8)
        return {"weight": codes, self.scale_name: block_scales(matrix, self.block)}

    def stored_bits(self, dtype: torch.dtype) -> int:
        return 8

    def contradicts(self, name: str, tensor: Tensor) -> bool:
        is_unused = name == "weight_zero_point" and not self.has_zero_points
        return is_unused and bool(tensor.float().any())

    def quantizes_input(self) -> bool:
        return self.inputs is not None

    def input_scale(self, tensors: Tensors) -> Tensor | None:
        return tensors[self.input_scale_name] if self.inputs == "static" else None


@dataclass(frozen=True)
class Nvfp4(Scheme):
    """As ModelOpt stores it."""

    GLOBAL_SCALE: ClassVar[str] = "weight_scale_2"

    def expected(self, rows: int, depth: int) -> dict[str, Expected]:
        return {
            self.CODES: Expected((torch.uint8,), (rows, depth // 2)),
            "weight_scale": Expected((_E4M3,), (rows, count_of(depth, 16))),
            self.GLOBAL_SCALE: _ONE_FLOAT,
        }

    def rebuilt(self) -> tuple[str, ...]:
        return self.CODES, "weight_scale"

    def as_factor(self, global_scale: Tensor) -> Tensor:
        return global_scale

    def decode(self, tensors: Tensors, rows: int, depth: int) -> Packed:
        codes = tensors[self.CODES]
        factor = self.as_factor(tensors[self.GLOBAL_SCALE].float()).reshape(-1, 1, 1)
        return Packed(
            codes,
            "nvfp4",
            tensors["weight_scale"],
            global_scale=factor.to(codes.device, non_blocking=True),
        )

    def encode(self, matrix: Packed, kept: Tensors) -> dict[str, Tensor]:
        return {self.CODES: matrix.data[0], "weight_scale": block_scales(matrix, (1, 16))}


@dataclass(frozen=True)
class DividedNvfp4(Nvfp4):
    """As compressed-tensors stores it, with a global scale that divides."""

    CODES = "weight_packed"
    GLOBAL_SCALE = "weight_global_scale"

    def as_factor(self, global_scale: Tensor) -> Tensor:
        return global_scale.reciprocal()


@dataclass(frozen=True)
class Mxfp4(Scheme):
    CODES = "weight_packed"
    SCALES: ClassVar[str] = "weight_scale"

    def expected(self, rows: int, depth: int) -> dict[str, Expected]:
        return {
            self.CODES: Expected((torch.uint8,), self.shape_of_codes(rows, depth)),
            self.SCALES: Expected(_EXPONENTS, (rows, count_of(depth, 32))),
        }

    def shape_of_codes(self, rows: int, depth: int) -> tuple[int, ...]:
        return rows, depth // 2

    def rebuilt(self) -> tuple[str, ...]:
        return self.CODES, self.SCALES

    def decode(self, tensors: Tensors, rows: int, depth: int) -> Packed:
        return Packed(tensors[self.CODES].flatten(2), "mxfp4", tensors[self.SCALES].view(_E8M0))

    def encode(self, matrix: Packed, kept: Tensors) -> dict[str, Tensor]:
        exponents = block_scales(matrix, (1, 32)).view(torch.uint8)
        return {self.CODES: matrix.data[0], self.SCALES: exponents}


@dataclass(frozen=True)
class Mxfp4Blocks(Mxfp4):
    """As gpt-oss stores it."""

    CODES = "blocks"
    SCALES = "scales"

    def shape_of_codes(self, rows: int, depth: int) -> tuple[int, ...]:
        return rows, depth // 32, 16
