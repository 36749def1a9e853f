"""Torch makes the random bits, so its generators, graphs and checkpointing work as usual."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


def random_bits(
    shape: Sequence[int], name: str, neighbour: Tensor, generator: torch.Generator | None
) -> Tensor:
    """53 in each int64, on the device of the argument `name`."""
    device = neighbour.device
    if generator is None:  # the compiler knows no other
        return torch.randint(1 << 53, shape, device=device)
    if not isinstance(generator, torch.Generator):
        raise TypeError(f"generator is {generator!r}, but must be a torch.Generator or None")
    if generator.device.type != device.type:
        raise ValueError(f"generator is on {generator.device}, but {name} is on {device}")
    return torch.randint(1 << 53, shape, generator=generator, device=device)
