"""What the ranks of an expert-parallel layer must agree on, and how they find out."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base import modes
from .exchange import Exchange


class Terms(NamedTuple):
    experts: int
    hidden: int
    top_k: int
    dtype: int  # its code, or 0 on a rank whose arguments were refused

    def as_number(self) -> int:
        """For a comparison on the device."""
        return ((self.hidden * 2**12 + self.top_k) * 2**18 + self.experts) * 4 + self.dtype


def _as_text(terms: Terms) -> str:
    return str([*terms[:3], modes.DTYPES[terms.dtype]])


def _tell(counts: Tensor, facts: list[int], group: Any) -> Any:
    """The rows of a count and the facts that went to each rank, and those that came from it."""
    told = torch.cat([counts[:, None], counts.new_tensor(facts).expand(len(counts), -1)], dim=1)
    return torch.stack([told, *Exchange(group).run(told)]).tolist()


def tell_of_refusal(device: torch.device, ranks: int, group: Any) -> None:
    """Answers the other ranks' `agree`, so that they raise too and none is left waiting."""
    counts = torch.zeros(ranks, dtype=torch.int64, device=device)
    _tell(counts, [False, *Terms(0, 0, 0, 0)], group)


def agree(
    counts: Tensor, terms: Terms, has_backward: bool, group: Any
) -> tuple[Exchange, list[int]]:
    """The exchange of `counts[r]` rows with each rank r, and the ranks without a backward pass.

    This waits for the GPU.
    """
    told, heard = _tell(counts, [has_backward, *terms], group)
    for rank, row in enumerate(heard):
        theirs = Terms(*row[2:])
        if not theirs.dtype:
            raise ValueError(f"rank {rank} of the group was given a bad argument; see its error")
        if theirs != terms:
            raise ValueError(
                f"the experts per rank, hidden size, top_k and dtype of x are {_as_text(terms)} "
                f"here and {_as_text(theirs)} on rank {rank}, but must be equal"
            )
    exchange = Exchange(group, [row[0] for row in told], [row[0] for row in heard])
    return exchange, [rank for rank, row in enumerate(heard) if not row[1]]
