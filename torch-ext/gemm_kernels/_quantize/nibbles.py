"""Brings other libraries' 4-bit codes into our order. Only whole bytes move, so copies stay small.

Each result has two neighbouring columns in a byte, with the first in its low nibble.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor


def columns_of(data: Tensor, sources: Tensor) -> Tensor:
    """Picks an even number of the columns of `data`, which is in our order already."""

    def picked(columns: Tensor) -> Tensor:
        return data.index_select(1, columns // 2).bitwise_right_shift_((columns % 2 * 4).byte())

    low = picked(sources[0::2]).bitwise_and_(15)
    return low.bitwise_or_(picked(sources[1::2]).bitwise_left_shift_(4))


def along_k_from_awq(words: Tensor) -> Tensor:
    """`[N, K]` from int32 `[K, N / 8]`, whose nibbles are the outputs 0, 2, 4, 6, 1, 3, 5, 7."""
    count, width = words.shape[1], (len(words) + 1) // 2
    if len(words) % 2:
        words = F.pad(words, (0, 0, 0, 1))
    # Whole words are transposed first, so that the bytes below stay within their rows.
    pairs = words.t().clone(memory_format=torch.contiguous_format).view(count, width, 2)
    even, odd = pairs.unbind(-1)
    # The two columns trade nibbles, after which each byte holds one output of both.
    traded = (even >> 4).bitwise_xor_(odd).bitwise_and_(0x0F0F0F0F)
    odd ^= traded
    even ^= traded.bitwise_left_shift_(4)
    del traded
    by_output = pairs.view(torch.uint8).view(count, width, 2, 2, 2).permute(0, 4, 2, 3, 1)
    return by_output.reshape(8 * count, width).contiguous()


def rows_from_high_first(flat: Tensor, rows: int, depth: int) -> Tensor:
    """From bytes whose first element is the high nibble, and whose rows have no gaps."""
    if depth % 2 == 0:
        return (flat << 4).bitwise_or_(flat >> 4).view(rows, depth // 2)
    # Every other row begins within a byte.
    width = depth // 2 + 1
    pairs = F.pad(flat, (0, -len(flat) % depth)).view(-1, depth)
    data = flat.new_zeros((len(pairs), 2, width))
    data[:, 0] = pairs[:, :width] << 4 | pairs[:, :width] >> 4
    data[:, 1] = pairs[:, width - 1 :] & 15
    data[:, 1, :-1] |= pairs[:, width:] & 0xF0
    return data.flatten(0, 1)[:rows]
