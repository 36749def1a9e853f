"""Scales that are powers of two, as DeepGEMM packs them: four e8m0 bytes to an int32, along K."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .._quantize.quantized import block_count

PER_WORD = 4
MANTISSA_BITS = 23


def bytes_of(words: Tensor) -> Tensor:
    flat = words.contiguous().view(-1).view(torch.uint8)  # a last axis of size 1 has any stride
    return flat.view(*words.shape[:-1], PER_WORD * words.shape[-1])


def powers_of(exponents: Tensor) -> Tensor:
    return (exponents.int() << MANTISSA_BITS).view(torch.float32)


def require_words(name: str, shape: Sequence[int], words: Tensor, block: Sequence[int]) -> None:
    wanted = [*shape[:-2], block_count(shape[-2], block[0])]
    wanted.append(block_count(shape[-1], PER_WORD * block[1]))
    if list(words.shape) != wanted:
        raise ValueError(
            f"{name} is packed and has shape {list(words.shape)}, but the recipe's blocks of "
            f"{block[0]} x {block[1]} need {wanted} for data of shape {list(shape)}, with K last"
        )


def unpacked(name: str, shape: Sequence[int], words: Tensor, block: Sequence[int]) -> Tensor:
    """A scale for each block of data of that shape."""
    require_words(name, shape, words, block)
    exponents = bytes_of(words)[..., : block_count(shape[-1], block[1])]
    if torch.compiler.is_compiling():  # Inductor lacks e8m0
        return powers_of(exponents)
    return exponents.view(torch.float8_e8m0fnu)
