"""Runs a step again and again: as a CUDA graph where it can be one."""

from __future__ import annotations

import functools
import threading
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .cache import Cache
from .layers import Given
from .reading import is_watched
from .step import Step, row_numbers

_SLOTS = 256  # a cache's length is a multiple of this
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
    inputs: list[Tensor] = field(default_factory=list)
    rows: Tensor | None = None
    logits: Tensor | None = None
    finished: Any = None  # an event

    def go_stale(self) -> None:
        self.signature, self.cache, self.logits, self.copies = None, None, None, []


class Decoder:
    def __init__(
        self, step: Step, given: Given, most_steps: int, graph: Graph, frees: bool
    ) -> None:
        """Takes over from transformers' cache, which `frees` empties."""
        self.step, self.given, self.graph = step, given, graph
        self.most_length = given.is_seen.shape[1] + most_steps
        self.rows = row_numbers(given.is_seen)
        layers = step.fused_layers()
        self.signature = step.signature() if self.rows.is_cuda else None
        if self.signature is not None:
            self.signature += [
                torch.is_inference_mode_enabled(),
                Cache.form_of(given.cache, layers),
            ]
        if graph.finished is not None:
            graph.finished.wait()
        capacity = self._capacity_for(given.is_seen.shape[1])
        if graph.cache and graph.signature == self.signature and graph.cache.capacity >= capacity:
            self.cache = graph.cache
            for kept, fresh in zip(graph.copies, step.copies):
                kept.copy_(fresh)
        else:
            graph.go_stale()
            self.cache = Cache(given.cache, layers, capacity)
        self.cache.take(given.cache, given.is_seen, frees)

    @property
    def can_run_ahead(self) -> bool:
        """Whether one step too many would go unnoticed."""
        outside = (self.step.embedding, self.step.rotary.module)
        return self.signature is not None and not any(map(is_watched, outside))

    def _capacity_for(self, length: int) -> int:
        """A cache grows with the text, which often ends long before its limit."""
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
        self.given = self.given._replace(positions=self.given.positions + 1)
        hidden = self.step.embedding(tokens)
        tables = self.step.rotary.tables(hidden, self.given.positions)
        inputs = [hidden, *(table for pair in tables.values() for table in pair)]
        if graph.logits is not None:
            torch._foreach_copy_(graph.inputs, inputs)
            graph.captured.replay()
            return graph.logits
        logits = self.step.run(hidden, tables, self.rows, cache, self.given)
        if self.signature is not None and cache.length < self.most_length:
            self._capture([tensor.clone() for tensor in inputs], [*tables])
        return logits

    def _capture(self, inputs: list[Tensor], kinds: list[Any]) -> None:
        """After a step has run as it is, which loads the kernels and shows any error."""
        graph, captured = self.graph, torch.cuda.CUDAGraph()
        tables = dict(zip(kinds, zip(inputs[1::2], inputs[2::2])))
        pool = None if graph.captured is None else graph.captured.pool()
        # `torch.cuda.graph` would wait for the GPU, and empty the allocator's cache.
        with CAPTURE_LOCK, torch.cuda.stream(_capture_stream(self.rows.device)):
            captured.capture_begin(pool, capture_error_mode="relaxed")
            try:
                logits = self.step.run(inputs[0], tables, self.rows, self.cache, self.given)
            finally:
                captured.capture_end()
        graph.captured, graph.signature, graph.cache = captured, self.signature, self.cache
        graph.copies, graph.inputs, graph.rows, graph.logits = (
            self.step.copies,
            inputs,
            self.rows,
            logits,
        )

    def close(self) -> None:
        if self.cache.nbytes > _MOST_KEPT_BYTES:
            self.graph.go_stale()
        if self.rows.is_cuda:
            self.graph.finished = torch.cuda.current_stream().record_event()
