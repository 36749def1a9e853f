"""Inputs for the tests.

"Exact" inputs are small integers times powers of two. Their products need no rounding in any
order of summation, so a result can be compared to the bit however few elements it has.
"""

import math
from dataclasses import dataclass

import torch

from benchmarks.operands import Operands

from . import reference
from .reference import E4M3

F32, F16, BF16, E8M0 = torch.float32, torch.float16, torch.bfloat16, torch.float8_e8m0fnu
FLOATS = [BF16, F16, F32]
SCALE_TYPES = [F32, BF16, F16, E8M0]
BLOCK_SIZES = [1, 32, 64, 128, None]
LAYOUTS = ["contiguous", "transposed", "padded", "misaligned", "stepped"]
# Up to here, inputs and references are made on the CPU, so the GPU runs little but our kernels.
SMALL = 1 << 20
GAP = 0xFF  # as a byte of any float type, NaN
INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# The blocks of a and b that have tuned kernels.
TUNED_BLOCKS = {
    "1x128 by 128x128": ((1, 128), (128, 128)),
    "1x128 by 1x128": ((1, 128), (1, 128)),
    "per row": ((1, None), (1, None)),
    "per tensor": ((None, None), (None, None)),
}
ALL_BLOCKS = TUNED_BLOCKS | {
    "1x64 by 64x64": ((1, 64), (64, 64)),
    "1x32 by 1x32": ((1, 32), (1, 32)),
    "128x128 by 1x128": ((128, 128), (1, 128)),
    "per row by 128x128": ((1, None), (128, 128)),
}


def bits(tensor):
    return tensor.view(INTEGER_OF_SIZE[tensor.element_size()])


def _strides(shape, layout):
    axes = list(reversed(range(len(shape))))
    if layout == "transposed":
        axes[:2] = reversed(axes[:2])
    strides, stride = [0] * len(shape), 2 if layout == "stepped" else 1
    for axis in axes:
        strides[axis] = stride
        stride *= max(1, shape[axis])
        if layout == "padded":
            stride += 16 + -stride % 16
        elif layout == "misaligned":
            stride += 3
    return strides


@dataclass
class Data:
    device: str

    def _maker(self, shape):
        return self.device if math.prod(shape) > SMALL else "cpu"

    def put(self, value, layout="contiguous"):
        """A copy on the device, in memory that ends with its last element and has NaN in gaps."""
        if isinstance(value, tuple):
            return tuple(self.put(part, layout) for part in value)
        if layout == "contiguous" or value.numel() == 0:
            return value.contiguous().to(self.device, copy=True)
        view = (value.shape, _strides(value.shape, layout), int(layout == "misaligned"))
        last = view[2] + sum((size - 1) * step for size, step in zip(*view[:2], strict=True))
        size = (last + 1) * value.element_size()
        memory = torch.full([size], GAP, dtype=torch.uint8, device=self._maker(value.shape))
        bits(memory.view(value.dtype)).as_strided(*view).copy_(bits(value))
        return memory.to(self.device).view(value.dtype).as_strided(*view)

    def nans(self, shape, dtype, layout="contiguous"):
        size = math.prod(shape) * dtype.itemsize
        memory = torch.full([size], GAP, dtype=torch.uint8, device=self._maker(shape))
        return self.put(memory.view(dtype).view(shape), layout)

    def indices(self, values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype).to(self.device)

    def normal(self, shape, dtype=BF16, spread=1.0):
        return self.put((spread * torch.randn(shape, device=self._maker(shape))).to(dtype))

    def integers(self, shape, dtype=BF16):
        return self.put(torch.randint(-3, 4, shape, device=self._maker(shape)).float().to(dtype))

    def operand(self, shape, block=(1, 128), dtype=E4M3, *, spread=1.0, positive=False):
        """Normal values; in FP8, with a scale that differs from block to block."""
        x = spread * torch.randn(shape, device=self._maker(shape))
        x = x.abs() if positive else x
        if dtype.itemsize > 1:
            return self.put(x.to(dtype))
        values, scale = reference.quantize(x, dtype, block)
        return self.put((values, scale * (0.5 + torch.rand_like(scale))))

    def weight(self, shape, block=(128, 128), dtype=E4M3, **options):
        """Keeps a product's values near 1, where the activations bend."""
        return self.operand(shape, block, dtype, spread=shape[-1] ** -0.5, **options)

    def big_weight(self, shape, block=(128, 128)):
        """Like `weight`, without full-size temporaries."""
        operands = Operands(self.device)
        return operands.scaled(operands.values(shape, E4M3), block)

    def exact(self, shape, block=(1, 128), dtype=E4M3, scale_type=F32, unit=1.0):
        if dtype.itemsize > 1:
            return self.put(self.integers(shape, dtype).cpu() * unit)
        scale = unit * 2.0 ** torch.randint(-2, 3, reference.scale_shape(shape, block))
        return self.integers(shape, dtype), self.put(scale.to(scale_type))

    def exact_input(self, shape, dtype=BF16):
        """Quantises without loss, since the largest FP8 values are 7 times a power of two."""
        x = torch.randint(-3, 4, shape).float()
        x[..., ::32] = 7
        factors = 2.0 ** torch.randint(-1, 2, (*shape[:-1], reference.block_count(shape[-1], 128)))
        return self.put((x * factors.repeat_interleave(128, -1)[..., : shape[-1]]).to(dtype))

    def routing(self, tokens, experts, top_k):
        ids = torch.rand(tokens, experts).argsort(-1)[:, :top_k].int()
        return self.put(ids), self.put(torch.randn(tokens, top_k).softmax(-1))

    def layer(
        self, tokens, hidden, inner, experts, top_k, dtype=E4M3, block=(128, 128), x_type=BF16
    ):
        """The arguments of `moe`, with an exact first product.

        In a small layer, a single inner value that FP8 rounds the other way would swamp the error.
        """
        x_type = x_type if dtype.itemsize == 1 else dtype
        unit = 2.0 ** -round(math.log2(100 * hidden) / 2)
        return (
            self.exact_input((tokens, hidden), x_type),
            self.exact((experts, 2 * inner, hidden), block, dtype, unit=unit),
            self.weight((experts, hidden, inner), block, dtype),
            *self.routing(tokens, experts, top_k),
        )


def ragged_size(rng, largest):
    """Tiny, beside the edge of a tile, a multiple of 16, or anything."""
    edge = rng.choice([8, 16, 64, 128, 256]) + rng.choice([-1, 0, 1])
    sizes = [rng.randint(1, 9), edge, 16 * rng.randint(1, largest // 16), rng.randint(1, largest)]
    return min(rng.choice(sizes), largest)


def random_operand(data, rng, shape, dtype):
    """An exact operand with any blocks, scale type and layouts."""
    if dtype.itemsize > 1:
        return data.put(data.exact(shape, dtype=dtype), rng.choice(LAYOUTS))
    block = rng.choice(BLOCK_SIZES), rng.choice([*BLOCK_SIZES, 128, 128, 128])
    parts = data.exact(shape, block, dtype, rng.choice(SCALE_TYPES))
    return tuple(data.put(part, rng.choice(LAYOUTS)) for part in parts)
