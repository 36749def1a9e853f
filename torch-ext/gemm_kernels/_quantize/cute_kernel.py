"""The CuTe DSL kernel that applies a formula and casts the result. Importing this imports the DSL.

It is laid out like ops/quantize/cuda/rows.cuh: a thread takes a chunk of eight neighbouring
elements of a row. A chunk outside the matrix reads the nearest one inside, which changes no block's
maximum, so only the stores need a guard. The DSL reads annotations at run time, so they are not
postponed here.
"""

import ctypes
import math
import operator
from collections.abc import Callable
from typing import Any

import cutlass
import cutlass.cute as cute
import cutlass.torch
import torch
from cutlass import Float32, Int32, Int64
from cutlass._mlir.dialects import arith, llvm
from cutlass._mlir.dialects import math as math_dialect

from .kernel_variant import CHUNK, Variant

_WARPS = 8
_ROW_WARPS = 16  # of a block that takes a whole row
# 8.9 can convert to FP8, but DSL 4.3.5 cannot compile that for it.
_ROUNDING_BY_HAND = {"sm_80", "sm_86", "sm_87", "sm_89"}
_TYPES = {
    torch.float32: cutlass.Float32,
    torch.float16: cutlass.Float16,
    torch.bfloat16: cutlass.BFloat16,
    torch.float8_e4m3fn: cutlass.Float8E4M3FN,
    torch.float8_e5m2: cutlass.Float8E5M2,
}
_GLOBAL_MEMORY = (getattr(cutlass, "AddressSpace", None) or cute.AddressSpace).gmem  # it moved

current_stream = cutlass.torch.current_stream


def _ptx(text: str) -> Callable[..., Any]:
    def emit(*operands: Any) -> Any:
        values = [Float32(operand).ir_value() for operand in operands]
        constraints = "=f" + ",f" * len(values)
        return Float32(llvm.inline_asm(Float32.mlir_type, values, text, constraints))

    return emit


def _op(build: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: Float32(build(*[operand.ir_value() for operand in operands]))


def _select(condition: Any, chosen: Any, other: Any) -> Any:
    return Float32(arith.select(condition.ir_value(), chosen.ir_value(), other.ir_value()))


def _constant(value: float) -> Any:
    return Float32(Float32(value).ir_value())  # the DSL would fold a bare one by Python's rules


def _condition(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda x, y: _select(compare(x, y), _constant(1.0), _constant(0.0))


_exp2 = _ptx("ex2.approx.ftz.f32 $0, $1;")
_fast_reciprocal = _ptx("rcp.approx.ftz.f32 $0, $1;")
_divide = _ptx("div.rn.f32 $0, $1, $2;")
_maximum = _ptx("max.NaN.f32 $0, $1, $2;")
_abs = _op(math_dialect.absf)
# Leaves infinity and NaN as they are.
_up_to_power_of_two = _ptx(
    "{ .reg .b32 bits; .reg .pred finite; mov.b32 bits, $1; setp.lt.f32 finite, $1, 0f7F800000; "
    "@finite add.u32 bits, bits, 0x7fffff; @finite and.b32 bits, bits, 0x7f800000; "
    "mov.b32 $0, bits; }"
)
# Chunks are loaded as 32-bit words, since 4.3.5 miscompiles the widening of sixteen bf16 values.
_PARTS_OF_WORD: dict[torch.dtype, list[Callable[..., Any]]] = {
    torch.float32: [Float32],
    torch.bfloat16: [_ptx("shl.b32 $0, $1, 16;"), _ptx("and.b32 $0, $1, 0xffff0000;")],
    torch.float16: [
        _ptx("{ .reg .b16 low, high; mov.b32 {low, high}, $1; cvt.f32.f16 $0, " + half + "; }")
        for half in ("low", "high")
    ],
}

_PRIMITIVES: dict[str, Callable[..., Any]] = {
    "constant": _constant,
    "result": lambda x: x,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _divide,
    "neg": _op(arith.negf),
    "abs": _abs,
    "maximum": _maximum,
    "minimum": _ptx("min.NaN.f32 $0, $1, $2;"),
    "less": _condition(operator.lt),
    "less_equal": _condition(operator.le),
    "equal": _condition(operator.eq),
    "where": lambda condition, chosen, other: _select(condition == 0.0, other, chosen),
    "exp": lambda x: _exp2(x * math.log2(math.e)),
    "sigmoid": lambda x: _fast_reciprocal(_exp2(x * -math.log2(math.e)) + 1.0),
    "pow": _op(math_dialect.powf),
    **{
        name: _op(getattr(math_dialect, name))
        for name in ("cos", "erf", "expm1", "log", "log1p", "rsqrt", "sin", "sqrt", "tanh")
    },
}


def _round_to_fp8(dtype: torch.dtype, value: Any) -> Any:
    """The code, as `round_to_fp8` in device/convert.cuh finds it for GPUs before 8.9."""
    dropped, bias = (20, 7) if dtype == torch.float8_e4m3fn else (21, 15)
    text = f"""{{ .reg .b32 size, shifter, sign; .reg .pred nan;
        abs.f32 size, $1; min.f32 size, size, {torch.finfo(dtype).max:.1f};
        and.b32 shifter, size, 0x7f800000; max.u32 shifter, shifter, {128 - bias << 23};
        add.u32 shifter, shifter, {dropped << 23};
        add.rn.f32 size, size, shifter; sub.rn.f32 size, size, shifter;
        mul.rn.f32 size, size, 0f{bias << 23:08x}; shr.u32 size, size, {dropped};
        mov.b32 sign, $1; shr.u32 sign, sign, 24; and.b32 sign, sign, 0x80; or.b32 size, size, sign;
        testp.notanumber.f32 nan, $1; selp.b32 $0, 0x7f, size, nan; }}"""
    code = llvm.inline_asm(Int32.mlir_type, [Float32(value).ir_value()], text, "=r,f")
    return Int32(code).to(cutlass.Uint8)


def _memory(dtype: Any, address: Any, count: int) -> Any:
    """`count` elements, aligned to their joint size or to 16 bytes."""
    alignment = min(16, count * dtype.width // 8)
    pointer = cute.make_ptr(dtype, address, _GLOBAL_MEMORY, assumed_align=alignment)
    return cute.make_tensor(pointer, cute.make_layout(count))


def _largest(values: list[Any]) -> Any:
    amax = _abs(values[0])
    for value in values[1:]:
        amax = _maximum(amax, _abs(value))
    return amax


def _max_over_lanes(value: Any, lanes: int) -> Any:
    for step in range(lanes.bit_length() - 1):
        value = _maximum(value, cute.arch.shuffle_sync_bfly(value, offset=1 << step))
    return value


class Numbers:
    """The kernel's integers as one argument, since the DSL spends microseconds on each argument."""

    COUNT = 14

    def __init__(self, values: list[Any]) -> None:
        self.values = values

    def groups(self) -> list[tuple[Any, ...]]:
        return [tuple(self.values[first : first + 3]) for first in range(0, self.COUNT, 3)]

    def __c_pointers__(self) -> list[int]:
        self.memory = (ctypes.c_int64 * self.COUNT)(*self.values)
        first = ctypes.addressof(self.memory)
        return list(range(first, first + 8 * self.COUNT, 8))

    def __get_mlir_types__(self) -> list[Any]:
        return [Int64.mlir_type] * self.COUNT

    def __new_from_mlir_values__(self, values: list[Any]) -> "Numbers":
        return Numbers([Int64(value) for value in values])


class GateKernel:
    """Each matrix comes as (address, row stride, column stride), and `size` as (rows, columns)."""

    def __init__(self, variant: Variant) -> None:
        self.variant = variant
        self.in_type, self.out_type = _TYPES[variant.in_type], _TYPES[variant.out_type]
        self.whole_rows = variant.block is None
        self.scaled = variant.out_type.itemsize == 1
        self.thread_rows = 2 if variant.access != "strided" and self.in_type.width == 16 else 1

    def address(self, matrix: Any, dtype: Any, row: Any, col: Any) -> Any:
        first, row_stride, col_stride = matrix
        return first + (row * row_stride + col * col_stride) * (dtype.width // 8)

    def load(self, matrix: Any, size: Any, row: Any, col: Any, count: int = CHUNK) -> list[Any]:
        row, dtype = cutlass.min(row, size[0] - 1), self.in_type
        if self.variant.access == "strided":
            cols = [cutlass.min(col + i, size[1] - 1) for i in range(CHUNK)]
            elements = [_memory(dtype, self.address(matrix, dtype, row, at), 1) for at in cols]
            return [element[0].to(Float32) for element in elements]
        first = (matrix[0], matrix[1], count // CHUNK)
        address = self.address(first, dtype, row, cutlass.min(col, size[1] - CHUNK))
        parts = _PARTS_OF_WORD[self.variant.in_type]
        words = _memory(Float32, address, count // len(parts)).load()
        return [part(words[i]) for i in range(count // len(parts)) for part in parts]

    def fetch(self, gate: Any, up: Any, size: Any, row: Any, col: Any) -> Any:
        if self.variant.access == "alternating":
            both = self.load(gate, size, row, col, 2 * CHUNK)
            return both[0::2], both[1::2]
        return self.load(gate, size, row, col), self.load(up, size, row, col)

    def activate(self, fetched: Any) -> list[Any]:
        return [self.variant.formula.evaluate(_PRIMITIVES, *pair) for pair in zip(*fetched)]

    def scale_for(self, amax: Any) -> Any:
        scale = _divide(_maximum(amax, 1e-30), torch.finfo(self.variant.out_type).max)
        return _up_to_power_of_two(scale) if self.variant.power_of_two else scale

    def divided(self, values: list[Any], scale: Any) -> list[Any]:
        inverse = _ptx("rcp.rn.f32 $0, $1;")(scale)
        return [value * inverse for value in values]

    def cast(self, values: list[Any]) -> Any:
        """Rounds to nearest even. FP8 saturates."""
        if self.scaled and self.variant.architecture in _ROUNDING_BY_HAND:
            codes = cute.make_rmem_tensor(CHUNK, cutlass.Uint8)
            for i, value in enumerate(values):
                codes[i] = _round_to_fp8(self.variant.out_type, value)
            return cute.recast_tensor(codes, self.out_type).load()
        wide = cute.make_rmem_tensor(CHUNK, Float32)
        for i, value in enumerate(values):
            wide[i] = value
        return wide.load().to(self.out_type)

    @cute.jit
    def store(self, out: Any, size: Any, row: Any, col: Any, chunk: Any) -> None:
        if cutlass.const_expr(self.variant.access == "strided"):
            narrow = cute.make_rmem_tensor(CHUNK, self.out_type)
            narrow.store(chunk)
            raw_type = cutlass.Uint8 if cutlass.const_expr(self.scaled) else self.out_type
            raw = cute.recast_tensor(narrow, raw_type)
            for i in cutlass.range_constexpr(CHUNK):
                element = _memory(raw_type, self.address(out, raw_type, row, col + i), 1)
                if (row < size[0]) & (col + i < size[1]):
                    element[0] = raw[i]
        else:
            address = self.address((out[0], out[1], 1), self.out_type, row, col)
            elements = _memory(self.out_type, address, CHUNK)
            if (row < size[0]) & (col < size[1]):
                elements.store(chunk)

    @cute.jit
    def store_scale(self, scales: Any, row: Any, block: Any, scale: Any, is_mine: Any) -> None:
        element = _memory(Float32, self.address(scales, Float32, row, block), 1)
        if is_mine:
            element[0] = scale

    def quantized(self, values: list[Any], scales: Any, size: Any, row: Any, col: Any) -> list[Any]:
        """Writes the scales of the blocks that start in this chunk."""
        block = self.variant.block
        assert block is not None
        width = min(block, CHUNK)
        result = []
        for first in range(0, CHUNK, width):
            part, at = values[first : first + width], col + first
            scale = self.scale_for(_max_over_lanes(_largest(part), block // width))
            is_mine = (row < size[0]) & (at < size[1]) & ((at & (block - 1)) == 0)
            self.store_scale(scales, row, at >> (block.bit_length() - 1), scale, is_mine)
            result += self.divided(part, scale)
        return result

    def run_rows(
        self, gate: Any, up: Any, out: Any, scales: Any, size: Any, row: Any, col: Any
    ) -> None:
        rows = [row + i for i in range(self.thread_rows)]
        for at, fetched in [(at, self.fetch(gate, up, size, at, col)) for at in rows]:
            values = self.activate(fetched)
            if self.scaled:
                values = self.quantized(values, scales, size, at, col)
            self.store(out, size, at, col, self.cast(values))

    @cute.kernel
    def by_tiles(self, gate: Any, up: Any, out: Any, scales: Any, size: Any, across: Int32) -> None:
        """A warp takes 256 columns of `thread_rows` rows."""
        thread, tile = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
        strip = tile // across
        row = (Int64(strip) * _WARPS + Int64(thread >> 5)) * self.thread_rows
        col = (Int64(tile - strip * across) * 32 + Int64(thread & 31)) * CHUNK
        self.run_rows(gate, up, out, scales, size, row, col)

    @cute.kernel
    def by_rows(self, gate: Any, up: Any, out: Any, scales: Any, size: Any, turns: Int32) -> None:
        """A block reads its row twice: for the largest value, and then to write it."""
        thread, row = cute.arch.thread_idx()[0], Int64(cute.arch.block_idx()[0])
        maxima = cute.make_tensor(cute.arch.alloc_smem(Float32, 32), cute.make_layout(32))
        amax = Float32(0.0)
        for turn in range(turns):
            col = (Int64(turn) * (_ROW_WARPS * 32) + Int64(thread)) * CHUNK
            amax = _maximum(amax, _largest(self.activate(self.fetch(gate, up, size, row, col))))
        amax = _max_over_lanes(amax, 32)
        if (thread & 31) == 0:
            maxima[thread >> 5] = amax
        cute.arch.sync_threads()
        scale = self.scale_for(_max_over_lanes(maxima[thread & (_ROW_WARPS - 1)], _ROW_WARPS))
        self.store_scale(scales, row, 0, scale, thread == 0)
        for turn in range(turns):
            at = (Int64(turn) * (_ROW_WARPS * 32) + Int64(thread)) * CHUNK
            values = self.divided(self.activate(self.fetch(gate, up, size, row, at)), scale)
            self.store(out, size, row, at, self.cast(values))

    @cute.jit
    def __call__(self, numbers: Numbers, stream: Any) -> None:
        gate, up, out, scales, size = numbers.groups()
        if cutlass.const_expr(self.whole_rows):
            turns = Int32((size[1] - 1) // (_ROW_WARPS * 32 * CHUNK) + 1)
            self.by_rows(gate, up, out, scales, size, turns).launch(
                grid=[Int32(size[0]), 1, 1], block=[_ROW_WARPS * 32, 1, 1], stream=stream
            )
        else:
            across = Int32((size[1] - 1) // (32 * CHUNK) + 1)
            down = Int32((size[0] - 1) // (_WARPS * self.thread_rows) + 1)
            self.by_tiles(gate, up, out, scales, size, across).launch(
                grid=[down * across, 1, 1], block=[_WARPS * 32, 1, 1], stream=stream
            )


def compile_kernel(variant: Variant, options: str = "") -> Any:
    """Needs no GPU. The result takes the `Numbers` of four matrices and a size, and a stream."""
    return cute.compile(
        GateKernel(variant),
        Numbers([0] * Numbers.COUNT),
        cute.runtime.make_fake_stream(),
        options=f"--gpu-arch {variant.architecture} {options}".rstrip(),
    )
