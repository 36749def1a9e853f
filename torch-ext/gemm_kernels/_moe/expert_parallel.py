"""A mixture-of-experts layer whose experts are spread over the ranks of a process group."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._base.calls import without_backward
from .._base.modes import PLAIN_TYPES, PLAN_ONLY
from .._quantize.activations import Activation
from .._quantize.operand import Operand, parts_of
from .._quantize.quantized import in_compute_type
from .layer import run_moe

_TERMS = "experts per rank, hidden size, top_k and dtype of x"
_DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def _exchange(rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
    arrived = rows.new_empty((sum(received), *rows.shape[1:]))
    dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=group)
    return arrived


def _agree(counts: Tensor, terms: list[int] | None, group: Any) -> tuple[list[int], list[int]]:
    """The tokens that go to each rank and come from it. This is the layer's one wait for the GPU.

    `terms` is None on a rank whose arguments were refused. Every rank learns of that or of a
    mismatch, so that all of them raise and none is left waiting.
    """
    ones = [1] * len(counts)
    mine = terms or [-1] * 4
    told = torch.cat([counts[:, None], counts.new_tensor(mine).expand(len(counts), -1)], dim=1)
    sent, heard = torch.stack([told, _exchange(told, ones, ones, group)]).tolist()
    for rank, (_, *theirs) in enumerate(heard if terms else []):
        if theirs[0] < 0:
            raise ValueError(f"rank {rank} of the group was given a bad argument; see its error")
        if theirs != mine:
            here, there = ([*values[:3], _DTYPES[values[3]]] for values in (mine, theirs))
            raise ValueError(
                f"the {_TERMS} are {here} here and {there} on rank {rank}, but must be equal"
            )
    return [row[0] for row in sent], [row[0] for row in heard]


def expert_parallel_moe(
    x: Tensor,
    gate_up: Operand,
    down: Operand,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    activation: Activation = "silu",
    gated: bool = True,
    interleaved: bool = False,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    compute_dtype: torch.dtype | None = None,
    batch_invariant: bool = False,
) -> Tensor:
    """`moe` over a process group, called by all its ranks together.

    Each rank passes its own tokens and its own experts: with L on each, rank r holds the ids from
    `r * L` to `(r + 1) * L - 1`. A token goes once to each rank that holds any of its experts.
    The token counts are read on the host, so the call cannot be captured in a CUDA graph.
    """
    if not dist.is_available() or not dist.is_initialized():
        raise ValueError("group needs torch.distributed; call init_process_group first")
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    if rank < 0:
        raise ValueError("group does not hold this process; call this on its members only")
    options = (activation, interleaved, gate_up_bias, down_bias, None, batch_invariant, gated)

    with torch.no_grad():
        try:
            given = parts_of("gate_up", gate_up), parts_of("down", down)
            first = in_compute_type("gate_up", given[0], compute_dtype)
            second = in_compute_type("down", given[1], compute_dtype)
            run_moe(PLAN_ONLY, x, first, second, expert_ids, expert_weights, *options)
        except (TypeError, ValueError, NotImplementedError):
            if isinstance(x, Tensor):  # which tells the device to use for telling the others
                _agree(x.new_zeros(ranks, dtype=torch.int64), None, group)
            raise
        share, hidden, top_k = first.data.shape[0], x.shape[-1], expert_ids.shape[-1]
        count = x.shape[:-1].numel()
        ids = expert_ids.reshape(count, top_k).long()

        # An id out of range has no rank, and so goes nowhere.
        holders = ids.div(share, rounding_mode="floor") if share else torch.full_like(ids, -1)
        wanted = (holders == torch.arange(ranks, device=x.device)[:, None, None]).any(dim=2)
        terms = [share, hidden, top_k, _DTYPES.index(x.dtype)]
        sent, received = _agree(wanted.sum(dim=1), terms, group)
        tokens = torch.nonzero_static(wanted, size=sum(sent))[:, 1]  # ordered by rank

        their_x, their_ids, their_weights = (
            _exchange(rows[tokens], sent, received, group)
            for rows in (x.reshape(count, hidden), ids, expert_weights.reshape(ids.shape).float())
        )
        # A rank's share may overflow fp16 where the total does not.
        mode = PLAIN_TYPES[torch.float32] if x.dtype == torch.float16 else 0
        # Other ranks' experts fall outside [0, share), and add nothing here.
        partial = run_moe(
            mode, their_x, first, second, their_ids - rank * share, their_weights, *options
        )
        returned = _exchange(partial, received, sent, group)

        # One rank's tokens are distinct, so adding rank by rank fixes the order of every sum.
        total = x.new_zeros((count, hidden), dtype=torch.float32)
        for places, rows in zip(tokens.split(sent), returned.split(sent)):
            total.index_add_(0, places, rows.float())
        result = total.to(x.dtype).reshape(x.shape)

    if not torch.is_grad_enabled():
        return result
    inputs = (x, expert_weights, *given[0], *given[1], gate_up_bias, down_bias)
    return without_backward(result, inputs)
