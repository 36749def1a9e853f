"""Hyper-connections in plain torch, in the type of the inputs. The benchmarks use it too."""

from __future__ import annotations

import torch
from torch import Tensor


def mhc_pre(
    streams: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    rounds: int = 20,
    eps: float = 1e-6,
    norm_eps: float = 1e-6,
) -> tuple[Tensor, Tensor, Tensor]:
    joined = streams.flatten(-2)
    mixes = joined / (joined.square().mean(-1, keepdim=True) + norm_eps).sqrt() @ fn.T
    logits = mixes * torch.cat([scale[:1].expand(4), scale[1:2].expand(4), scale[2:].expand(16)])
    logits = logits + base
    comb = logits[..., 8:].unflatten(-1, (4, 4)).softmax(-1) + eps
    for axis in [-2] + [-1, -2] * (rounds - 1):
        comb = comb / (comb.sum(axis, keepdim=True) + eps)
    x = ((logits[..., :4, None].sigmoid() + eps) * streams).sum(-2)
    return 2 * logits[..., 4:8].sigmoid(), comb, x


def mhc_post(y: Tensor, streams: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    """Written without a product of matrices, so that a compiler can fuse all of it."""
    return post[..., None] * y[..., None, :] + (comb[..., None] * streams[..., None, :]).sum(-3)
