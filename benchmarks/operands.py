"""Random operands, made on the device, that fill the FP8 range and give results near 1."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tests.support import reference
from tests.support.reference import E4M3, Block, Scaled

from .timing import DENSE_CALLS

COLD_BYTES = 160_000_000  # over three times the H100's L2
_FP8_SPREAD = 160.0  # as for normal values once their blocks are scaled to the type's range
_CHUNK = 1 << 26


def rotation_calls(copies: int) -> int:
    """Whole turns through the copies, so that a replay never starts on a warm one."""
    return copies * math.ceil(DENSE_CALLS / copies)


class Operands:
    """All weights are views of one pool per type, so that a new shape costs no new data."""

    def __init__(self, device: str = "cuda", cold_bytes: int = COLD_BYTES) -> None:
        self.device = device
        self.cold_bytes = cold_bytes
        self._pools: dict[torch.dtype, Tensor] = {}

    def values(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        result = torch.empty(math.prod(shape), dtype=dtype, device=self.device)
        for chunk in result.split(_CHUNK):
            normal = torch.randn(len(chunk), device=self.device)
            chunk.copy_(normal.mul_(_FP8_SPREAD).clamp_(-448, 448) if dtype == E4M3 else normal)
        return result.view(*shape)

    def pooled(self, shapes: Sequence[Sequence[int]], dtype: torch.dtype) -> list[Tensor]:
        sizes = [math.prod(shape) for shape in shapes]
        if dtype not in self._pools or len(self._pools[dtype]) < sum(sizes):
            self._pools[dtype] = self.values([sum(sizes)], dtype)
        parts = self._pools[dtype][: sum(sizes)].split(sizes)
        return [part.view(*shape) for part, shape in zip(parts, shapes, strict=True)]

    def copies(self, shape: Sequence[int], dtype: torch.dtype) -> list[Tensor]:
        """Enough matrices that none is still in L2 when its turn comes again."""
        count = math.ceil(self.cold_bytes / (math.prod(shape) * dtype.itemsize))
        return self.pooled([shape] * count, dtype)

    def cold_copies(self, tensor: Tensor, times: int = 1) -> list[Tensor]:
        return [tensor.clone() for _ in range(math.ceil(times * self.cold_bytes / tensor.nbytes))]

    def scaled(self, data: Tensor, block: Block = (128, 128)) -> Scaled:
        """Weights with contiguous scales, as a checkpoint holds them."""
        size = 1 / (_FP8_SPREAD * math.sqrt(data.shape[-1]))
        scale = torch.empty(reference.scale_shape(data.shape, block), device=self.device)
        return data, scale.uniform_(0.5 * size, 1.5 * size)

    def weights(self, n: int, k: int, block: Block = (128, 128)) -> list[Scaled]:
        return [self.scaled(data, block) for data in self.copies((n, k), E4M3)]

    def l2_flush(self) -> Callable[[], object]:
        """Reads, since a write would leave dirty lines for the next kernel to pay for."""
        lines = torch.zeros(self.cold_bytes // 4 // 4096, 4096, device=self.device)
        return lambda: lines.amax(dim=1)
