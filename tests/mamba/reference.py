"""The plain recurrences, a token at a time. Give them float64; autograd has their gradients."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def _starts(seq_idx: Tensor, t: int) -> Tensor:
    return seq_idx[:, t] != seq_idx[:, max(t - 1, 0)]


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    activation: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the result and the final states."""
    window = initial_states
    if window is None:
        window = x.new_zeros(*x.shape[:2], weight.shape[1] - 1)
    results = [x[..., :0]]
    for t in range(x.shape[2]):
        if seq_idx is not None:
            window = torch.where(_starts(seq_idx, t)[:, None, None], 0, window)
        window = torch.cat([window, x[..., t : t + 1]], -1)
        results.append((window * weight).sum(-1, keepdim=True))
        window = window[..., 1:]
    out = torch.cat(results, -1) + (0 if bias is None else bias[:, None])
    return F.silu(out) if activation else out, window


def _recurrence(
    x: Tensor,
    step: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    state: Tensor,
    seq_idx: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Tokens come second. `step`, `A`, `B` and `C` broadcast to the state."""
    results = [x[:, :0]]
    tokens = zip(x.unbind(1), step.unbind(1), B.unbind(1), C.unbind(1), strict=True)
    for t, (value, size, b, c) in enumerate(tokens):
        if seq_idx is not None:
            state = torch.where(_starts(seq_idx, t).view(-1, *[1] * (state.dim() - 1)), 0, state)
        state = (size * A).exp() * state + size * value[..., None] * b
        results.append((state * c).sum(-1)[:, None])
    out = torch.cat(results, 1) + (0 if D is None else D * x)
    return out if z is None else out * F.silu(z), state


def chunk_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
) -> tuple[Tensor, Tensor]:
    batch, _, heads, size = x.shape
    step = dt if dt_bias is None else dt + dt_bias
    step = (F.softplus(step) if dt_softplus else step).clamp(*dt_limit)[..., None, None]
    B, C = (part.repeat_interleave(heads // part.shape[2], 2)[:, :, :, None] for part in (B, C))
    if initial_states is None:
        initial_states = x.new_zeros(batch, heads, size, B.shape[-1])
    D = D[:, None] if D is not None and D.dim() == 1 else D
    return _recurrence(x, step, A[:, None, None], B, C, D, z, initial_states, seq_idx)


def selective_scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    batch, dim, tokens = u.shape

    def by_channel(part: Tensor) -> Tensor:
        if part.dim() == 2:
            return part.expand(batch, tokens, -1, -1)
        part = part if part.dim() == 4 else part[:, None]
        return part.repeat_interleave(dim // part.shape[1], 1).permute(0, 3, 1, 2)

    step = delta.mT if delta_bias is None else delta.mT + delta_bias
    step = (F.softplus(step) if delta_softplus else step)[..., None]
    if initial_states is None:
        initial_states = u.new_zeros(batch, *A.shape)
    B, C, z = by_channel(B), by_channel(C), None if z is None else z.mT
    out, state = _recurrence(u.mT, step, A, B, C, D, z, initial_states, seq_idx)
    return out.mT, state


def norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
) -> tuple[Tensor]:
    gate = 1 if z is None else F.silu(z)
    groups = (x if norm_before_gate else x * gate).unflatten(-1, (-1, group_size or x.shape[-1]))
    out = (groups * (groups.square().mean(-1, keepdim=True) + eps).rsqrt()).flatten(-2) * weight
    out = out if bias is None else out + bias
    return (out * gate if norm_before_gate else out,)
