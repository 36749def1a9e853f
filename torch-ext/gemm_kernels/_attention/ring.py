"""Attention over a sequence that the ranks of a group share out. Keys and values go round."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._base import modes
from .._base.calls import call, run_raw
from .._base.transforms import refuse_hidden_derivatives
from .._quantize.packed import require_tensor
from .full import BACKWARD, FORWARD, Operands, numbers_of
from .merge import MERGE

_IN_FP32 = modes.PLAIN_TYPES[torch.float32]
_ALL = slice(None)


class _Step(NamedTuple):
    """The own queries that see the visiting keys, and those keys."""

    queries: slice
    keys: slice
    numbers: tuple[Any, ...]


class _Ring(NamedTuple):
    group: Any
    causal: bool
    zigzag: bool
    scale: float | None
    softcap: float | None

    def step(self, turn: int, tokens: int) -> _Step | None:
        """The keys of turn `turn` come from that many ranks back."""
        numbers = (*numbers_of(self.causal and turn == 0, self.scale, self.softcap), _IN_FP32)
        are_earlier, half = turn <= dist.get_rank(self.group), tokens // 2
        if turn == 0 or not self.causal:
            return _Step(_ALL, _ALL, numbers)
        if not self.zigzag:
            return _Step(_ALL, _ALL, numbers) if are_earlier else None
        if are_earlier:
            return _Step(_ALL, slice(half), numbers)
        return _Step(slice(half, None), _ALL, numbers)

    def pass_on(self, flat: Tensor) -> Callable[[], Tensor]:
        """Starts to send it to the next rank. The result waits for that of the rank before."""
        rank, ranks = dist.get_rank(self.group), dist.get_world_size(self.group)
        if ranks == 1:
            return lambda: flat
        received = torch.empty_like(flat)
        before, after = (
            [len(flat) * (other == (rank + side) % ranks) for other in range(ranks)]
            for side in (-1, 1)
        )
        # Unlike a send, this takes CUDA tensors on gloo too.
        work = dist.all_to_all_single(received, flat, before, after, self.group, async_op=True)

        def wait() -> Tensor:
            work.wait()
            return received

        return wait

    def visitors(self, k: Tensor, v: Tensor) -> Iterator[tuple[_Step | None, Tensor, Tensor]]:
        """While the caller works on one rank's keys and values, the next are on their way."""
        ranks = dist.get_world_size(self.group)
        flat = torch.cat([k.flatten(), v.flatten()])
        for turn in range(ranks):
            arrival = self.pass_on(flat) if turn + 1 < ranks else None
            yield (self.step(turn, k.shape[1]), *_split(flat, k, v))
            flat = arrival() if arrival else flat


def _split(flat: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    return flat[: k.numel()].view(k.shape), flat[k.numel() :].view(v.shape)


def _forward(ring: _Ring, q: Tensor, k: Tensor, v: Tensor, sinks: Any) -> tuple[Tensor, Tensor]:
    # A step writes part 1. The running result moves between its neighbours, so no merge copies.
    outs = q.new_empty((3, *q.shape[:-1], v.shape[-1]), dtype=torch.float32)
    lses = q.new_empty((3, *q.shape[:-1]), dtype=torch.float32)
    running = 0
    for turn, (step, keys, values) in enumerate(ring.visitors(k, v)):
        if step is None:
            continue
        part, rows = min(turn, 1), step.queries
        operands = Operands(
            q[:, rows], keys[:, step.keys], values[:, step.keys], None if turn else sinks
        )
        run_raw(FORWARD.write, outs[part, :, rows], lses[part, :, rows], *operands, *step.numbers)
        if turn:
            outs[1, :, : rows.start or 0], lses[1, :, : rows.start or 0] = 0.0, -torch.inf
            both, running = slice(running // 2, running // 2 + 2), 2 - running
            run_raw(MERGE.write, outs[running], lses[running], outs[both], lses[both])
    return outs[running].to(q.dtype), lses[running].clone()


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ring: _Ring, *tensors: Any) -> tuple[Tensor, Tensor]:
        out, lse = _forward(ring, *tensors)
        ctx.ring = ring
        ctx.save_for_backward(out, lse, *tensors)
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
        out, lse, q, k, v, sinks = ctx.saved_tensors
        d_q, d_sinks = torch.zeros_like(q, dtype=torch.float32), None
        # The keys' gradients follow them a turn behind, and one more turn brings them home.
        arrival: Callable[[], Tensor] = q.new_zeros(
            k.numel() + v.numel(), dtype=torch.float32
        ).detach
        for turn, (step, keys, values) in enumerate(ctx.ring.visitors(k, v)):
            if step is None:
                arrival = ctx.ring.pass_on(arrival())
                continue
            *of_rows, queries = (each[:, step.queries] for each in (d_out, d_lse, out, lse, q))
            operands = Operands(
                queries, keys[:, step.keys], values[:, step.keys], None if turn else sinks
            )
            terms = call(BACKWARD, (*of_rows, *operands, *step.numbers), unseen=True)
            d_q[:, step.queries] += terms[0]
            if operands.sinks is not None:
                d_sinks = terms[3].to(sinks.dtype)
            flat = arrival()
            for total, term in zip(_split(flat, k, v), terms[1:3]):
                total[:, step.keys] += term
            arrival = ctx.ring.pass_on(flat)
        return None, d_q.to(q.dtype), *_split(arrival().to(k.dtype), k, v), d_sinks


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Any = None,
    causal: bool = False,
    zigzag: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """`attention` over all ranks' tokens. Each gives its own as `[batch, tokens, heads, size]`.

    Of `n` ranks, rank `r` holds part `r` of `n`; with `zigzag`, parts `r` and `2n - 1 - r` of `2n`.
    """
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        require_tensor(name, tensor)
        if tensor.dim() != 4:
            form = "[batch, tokens, heads, size]"
            raise ValueError(f"{name} has shape {list(tensor.shape)}, but must be {form}")
        if tensor.dtype != q.dtype or q.dtype not in (torch.bfloat16, torch.float16):
            raise TypeError(f"{name} has dtype {tensor.dtype}; q, k and v must be all bf16 or fp16")
    tokens = q.shape[1]
    if causal and k.shape[1] != tokens:
        raise ValueError(f"k has {k.shape[1]} tokens, but a causal ring needs q's {tokens}")
    if causal and zigzag and tokens % 2:
        raise ValueError(f"q has {tokens} tokens, but zigzag needs two equal parts")
    refuse_hidden_derivatives((q, k, v, sinks))
    ring = _Ring(group, bool(causal), bool(zigzag), scale, softcap)
    results = _RingAttention.apply(ring, q, k, v, sinks)  # type: ignore[no-untyped-call]
    return results if return_lse else results[0]
