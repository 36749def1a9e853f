"""How the stand-ins for cuSOLVER and cuBLAS see column-major matrices."""

import torch

from .calling import memory, numbers

# That of a grid's second axis, along which batched kernels count.
MOST_IN_BATCH = 65535


def packed(address, dtype, count, rows, cols, pitch):
    assert address and 0 < count <= MOST_IN_BATCH and pitch >= rows
    return memory(address, dtype, [count, rows, cols], [pitch * cols, 1, pitch])


def listed(addresses, dtype, count, rows, cols, pitch):
    """Matrices by an array of their addresses, which in our calls lie one after another."""
    first, *_ = addresses = numbers(addresses, count, torch.int64)
    assert addresses == [first + i * pitch * cols * dtype.itemsize for i in range(count)]
    return packed(first, dtype, count, rows, cols, pitch)


def from_triangle(a, upper):
    lower = (a.mT if upper else a).double().tril()
    return lower + lower.tril(-1).mT
