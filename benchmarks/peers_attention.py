"""Decode attention in FlashInfer and cuDNN. A name's part after "/" is a setting."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .peers import PDL_SETTINGS
from .timing import Contender

_WORKSPACE_BYTES = 256 << 20

Check = Callable[[Tensor], float]


@dataclass(frozen=True)
class Decode:
    """One step's operands, as `paged_attention` takes them."""

    q: Tensor
    caches: Sequence[tuple[Tensor, Tensor]]  # copies of the keys and values, used in turn
    page_table: Tensor
    lengths: Tensor
    k_scale: float | None = None

    def cache(self, call: int) -> tuple[Tensor, Tensor]:
        return self.caches[call % len(self.caches)]

    @property
    def page_size(self) -> int:
        return self.caches[0][0].shape[1]

    def unpaged(self) -> Decode:
        """The same memory, read as one heads-first page for each of the equally long sequences."""
        batch = len(self.q)

        def view(cache: Tensor) -> Tensor:
            memory = cache if cache.is_contiguous() else cache.transpose(1, 2)
            return memory.view(batch, cache.shape[2], -1, cache.shape[3]).transpose(1, 2)

        table = torch.arange(batch, device=self.q.device)[:, None]
        return replace(self, caches=[(view(k), view(v)) for k, v in self.caches], page_table=table)


def page_lists(step: Decode) -> tuple[Tensor, Tensor, Tensor]:
    """Where each sequence starts in one list of all pages, that list, and each last page's keys."""
    lengths, table = step.lengths.cpu(), step.page_table.cpu()
    counts = (lengths + step.page_size - 1) // step.page_size
    pages = table[torch.arange(table.shape[1]) < counts[:, None]]
    starts = F.pad(counts.cumsum(0), (1, 0))
    return starts.int(), pages.int(), (lengths - (counts - 1) * step.page_size).int()


def _token_starts(step: Decode) -> Tensor:
    return torch.arange(len(step.q) + 1, dtype=torch.int32) * step.q.shape[1]


@functools.cache
def _workspace(device: torch.device) -> Tensor:
    return torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)


def _planned(step: Decode, variant: str) -> Any:
    """Not in FlashInfer's graph mode, which pads the grid so that later plans fit in it too."""
    library = importlib.import_module("flashinfer")
    keys = step.caches[0][0]
    _, tokens, heads, size = step.q.shape
    problem = (*page_lists(step), heads, keys.shape[2], size, step.page_size)
    types = {"q_data_type": step.q.dtype, "kv_data_type": keys.dtype}
    workspace = _workspace(keys.device)
    # It follows the strides, so a heads-first cache can be passed as its transposed view.
    if tokens > 1:
        wrapper = library.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD", backend=variant)
        wrapper.plan(_token_starts(step), *problem, causal=True, **types)
    else:
        options = {} if variant == "cuda cores" else {"use_tensor_cores": True, "backend": variant}
        wrapper = library.BatchDecodeWithPagedKVCacheWrapper(workspace, "NHD", **options)
        wrapper.plan(*problem, **types)
    return wrapper


def flashinfer_paged(step: Decode, check: Check) -> dict[str, Contender]:
    """Each plans in its first call, which the race neither captures nor times."""
    variants = ["fa2"]
    if step.caches[0][0].dtype == step.q.dtype:
        variants.append("fa3")
    if step.q.shape[1] == 1:
        variants.append("cuda cores")
    planned = functools.cache(functools.partial(_planned, step))
    q = step.q.flatten(0, 1)
    out = torch.empty_like(q)  # or the prefill wrapper would zero a new one in every call

    def run(variant: str, pdl: bool, call: int) -> Tensor:
        planned(variant).run(q, step.cache(call), out=out, k_scale=step.k_scale, enable_pdl=pdl)
        return out.view_as(step.q)

    return {
        f"FlashInfer/{variant}, {setting}": Contender(functools.partial(run, variant, pdl), check)
        for variant in variants
        for setting, pdl in PDL_SETTINGS.items()
        if not (pdl and variant == "fa3")  # which ignores it
    }


def flashinfer_latent(step: Decode, check: Check) -> dict[str, Contender]:
    """For one new token, and values that are the first part of the keys."""
    _, _, heads, size = step.q.shape
    latent = step.caches[0][1].shape[-1]
    sizes = [latent, size - latent]
    q = [part.contiguous() for part in step.q[:, 0].split(sizes, -1)]
    caches = [keys[:, :, 0].split(sizes, -1) for keys, _ in step.caches]

    @functools.cache
    def planned(backend: str) -> Any:
        library = importlib.import_module("flashinfer.mla")
        wrapper = library.BatchMLAPagedAttentionWrapper(_workspace(step.q.device), backend=backend)
        starts, pages, _ = page_lists(step)
        wrapper.plan(
            *(_token_starts(step), starts, pages, step.lengths.cpu()),
            *(heads, *sizes, step.page_size),
            causal=False,
            sm_scale=size**-0.5,
            q_data_type=step.q.dtype,
            kv_data_type=step.q.dtype,
        )
        return wrapper

    def run(backend: str, call: int) -> Tensor:
        return planned(backend).run(*q, *caches[call % len(caches)])[:, None]

    return {
        f"FlashInfer/{backend}": Contender(functools.partial(run, backend), check)
        for backend in ("fa2", "fa3")
    }


def cudnn(step: Decode, check: Check) -> Contender:
    """For a step that is `unpaged`."""
    q = step.q.transpose(1, 2).contiguous()
    tokens, keys = q.shape[2], step.page_size
    mask = None
    if tokens > 1:  # `is_causal` would take the new tokens for the sequence's first
        mask = q.new_full((1, 1, tokens, keys), -torch.inf).triu(keys - tokens + 1)

    def run(call: int) -> Tensor:
        k, v = (cache.transpose(1, 2) for cache in step.cache(call))
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(1, 2)

    return Contender(run, check)
