"""Runs a step again and again: as a CUDA graph where it can be one."""

from __future__ import annotations

import functools
import sys
import threading
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .cache import Cache
from .layers import Given
from .reading import is_watched
from .step import Step, contents_of, row_numbers

_SLOTS = 256  # a cache's length is a multiple of this
_SPAN = 256  # steps whose angles are made at once
_MOST_KEPT_BYTES = 1 << 30

# While a graph is captured, torch's CUDA generator fails in every other thread.
CAPTURE_LOCK = threading.Lock()


@functools.cache
def _capture_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


@dataclass
class Graph:
    """A captured step, with the memory that it reads beside the weights. It holds none of those."""

    captured: Any = None  # kept once it is stale too, so that the next can have its memory
    signature: list[Any] | None = None
    cache: Cache | None = None
    copies: list[Tensor] = field(default_factory=list)
    inputs: Any = None  # the hidden states, the tables of angles, and each sequence's row in those
    logits: Tensor | None = None
    finished: Any = None  # an event

    def go_stale(self) -> None:
        self.signature = self.cache = self.inputs = self.logits = None
        self.copies = []


class Decoder:
    def __init__(
        self, step: Step, given: Given, most_steps: int, graph: Graph, frees: bool
    ) -> None:
        """Takes over from transformers' cache, which `frees` empties."""
        self.step, self.given, self.graph = step, given, graph
        self.most_length = given.is_seen.shape[1] + most_steps
        self.rows, self.steps = row_numbers(given.is_seen), 0
        self.tables: Any = None
        self.contents = contents = contents_of(enumerate(step.layers))
        self.returns_states = bool(contents.recurrent) and not frees
        self.signature = step.signature() if self.rows.is_cuda else None
        self.span = _SPAN if self._is_unwatched and step.rotary.is_fixed else 1
        if self.signature is not None:
            self.signature += [
                self.span,
                torch.is_inference_mode_enabled(),
                Cache.form_of(given.cache, contents),
            ]
        if graph.finished is not None:
            graph.finished.wait()
        capacity = self._capacity_for(given.is_seen.shape[1])
        if graph.cache and graph.signature == self.signature and graph.cache.capacity >= capacity:
            self.cache, (_, self.tables, self.rows) = graph.cache, graph.inputs
            for kept, fresh in zip(graph.copies, step.copies):
                kept.copy_(fresh)
        else:
            graph.go_stale()
            self.cache = Cache(contents, given.is_seen, capacity)
        self.cache.take(given.cache, given.is_seen, frees)

    @property
    def can_run_ahead(self) -> bool:
        """Whether one step too many would go unnoticed. A state cannot give a token up again."""
        return self._is_unwatched and not self.returns_states

    @property
    def _is_unwatched(self) -> bool:
        outside = (self.step.embedding, self.step.rotary.module)
        return self.signature is not None and not any(map(is_watched, outside))

    def _capacity_for(self, length: int) -> int:
        """A cache grows with the text, which often ends long before its limit."""
        if not self.contents.is_latent:
            return sys.maxsize  # states alone hold any length
        wanted = min(length + length // 4 + _SLOTS, self.most_length)
        return -(-wanted // _SLOTS) * _SLOTS

    def advance(self, tokens: Tensor) -> Tensor:
        """The logits that follow `tokens` `[batch, 1]`. They last until the next call."""
        cache, graph = self.cache, self.graph
        if cache.length == cache.capacity:
            graph.go_stale()
            self.most_length = max(self.most_length, cache.length + 1)
            cache.grow(self._capacity_for(cache.length))
        cache.length += 1
        hidden = self.step.embedding(tokens)
        if self.steps % self.span == 0:
            self._make_angles(hidden)
        self.steps += 1
        if graph.logits is not None:
            graph.inputs[0].copy_(hidden)
            graph.captured.replay()
            return graph.logits
        logits = self.step.run(hidden, self.tables, self.rows, cache, self.given)
        if self.signature is not None and cache.length < self.most_length:
            self._capture(hidden.clone())
        return logits

    def _make_angles(self, hidden: Tensor) -> None:
        """For the next `span` steps, each of which first moves on by a row."""
        ahead = torch.arange(1, self.span + 1, device=hidden.device)
        self.given = self.given._replace(positions=self.given.positions[:, -1:] + ahead)
        tables = self.step.rotary.tables(hidden, self.given.positions)
        if self.tables is None:
            self.tables = {
                kind: tuple(map(torch.empty_like, pair)) for kind, pair in tables.items()
            }
        for kind, pair in tables.items():
            torch._foreach_copy_(self.tables[kind], pair)
        self.rows.copy_(row_numbers(hidden) * self.span - 1)

    def _capture(self, hidden: Tensor) -> None:
        """After a step has run as it is, which loads the kernels and shows any error."""
        graph, captured = self.graph, torch.cuda.CUDAGraph()
        pool = None if graph.captured is None else graph.captured.pool()
        # `torch.cuda.graph` would wait for the GPU, and empty the allocator's cache.
        with CAPTURE_LOCK, torch.cuda.stream(_capture_stream(hidden.device)):
            captured.capture_begin(pool, capture_error_mode="relaxed")
            try:
                logits = self.step.run(hidden, self.tables, self.rows, self.cache, self.given)
            finally:
                captured.capture_end()
        graph.captured, graph.signature, graph.cache = captured, self.signature, self.cache
        graph.copies, graph.logits = self.step.copies, logits
        graph.inputs = hidden, self.tables, self.rows

    def close(self) -> None:
        if self.cache.nbytes > _MOST_KEPT_BYTES:
            self.graph.go_stale()
        if self.rows.is_cuda:
            self.graph.finished = torch.cuda.current_stream().record_event()
