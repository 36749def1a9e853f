"""The keys and values while a fused model decodes, and their way from and to transformers' cache.

Each page holds one key, so the page table can say all that a mask does: padding has no page. A
layer whose cache keeps only a window gets a ring of that many pages.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .states import States


class Contents(NamedTuple):
    """What fused layers keep from step to step, by their indices."""

    is_latent: dict[int, bool]  # for each that has keys and values
    recurrent: tuple[int, ...]  # those with a state-space mixer


class Pages(NamedTuple):
    keys: Tensor
    values: Tensor | None  # latent attention has both in `keys`
    table: Tensor
    lengths: Tensor


def window_of(layer: Any) -> int | None:
    """Of a layer of transformers' cache."""
    return int(layer.sliding_window) if layer.is_sliding else None


def _runs(first: int, end: int, ring: int) -> Iterator[tuple[slice, slice]]:
    """Where these positions lie in a ring, and among themselves."""
    done = 0
    while first + done < end:
        start = (first + done) % ring
        count = min(end - first - done, ring - start)
        yield slice(start, start + count), slice(done, done + count)
        done += count


@dataclass
class _Layer:
    stores: list[Tensor]  # [heads, batch, ring, size]: keys and values, or one for both
    window: int | None

    @property
    def ring(self) -> int:
        return self.stores[0].shape[2]

    def as_given(self, key_size: int) -> list[Tensor]:
        """Keys and values as `[batch, heads, ring, size]`."""
        stores = (
            self.stores if len(self.stores) == 2 else self.stores[0].tensor_split([key_size], 3)
        )
        return [store.transpose(0, 1) for store in stores]


class Cache:
    def __init__(self, contents: Contents, is_seen: Tensor, capacity: int) -> None:
        self.is_latent, self.capacity = contents.is_latent, capacity
        self.states = States(contents.recurrent)
        self.lengths = is_seen.new_empty(len(is_seen), dtype=torch.int32)
        self.length = 0
        self._layers: dict[int, _Layer] = {}
        self._tables: dict[int, Tensor] = {}

    @staticmethod
    def form_of(given: Any, contents: Contents) -> list[Any]:
        is_latent = contents.is_latent
        layers = ((index, given.layers[index]) for index in is_latent)
        return States.form_of(given, contents.recurrent) + [
            (
                index,
                is_latent[index],
                window_of(layer),
                layer.keys.dtype,
                layer.keys.device,
                *layer.keys.shape[:2],
                layer.keys.shape[3],
                layer.values.shape[3],
            )
            for index, layer in layers
        ]

    @property
    def nbytes(self) -> int:
        stores = (store for layer in self._layers.values() for store in layer.stores)
        return self.states.nbytes + sum(store.nbytes for store in stores)

    def take(self, given: Any, is_seen: Tensor, frees: bool) -> None:
        """`is_seen` is `[batch, length]`. With `frees`, the given layers go one by one."""
        self._is_seen, self.length = is_seen, is_seen.shape[1]
        self.lengths.fill_(self.length)
        self.states.take(given, frees)
        for index, is_latent in self.is_latent.items():
            source = given.layers[index]
            pair = source.keys, source.values
            if index not in self._layers:
                batch, heads = source.keys.shape[:2]
                sizes, window = [part.shape[3] for part in pair], window_of(source)
                shape = heads, batch, min(window or self.capacity, self.capacity)
                sizes = [sum(sizes)] if is_latent else sizes
                self._layers[index] = _Layer([pair[0].new_empty(*shape, n) for n in sizes], window)
            layer = self._layers[index]
            for store, part in zip(layer.as_given(pair[0].shape[3]), pair):
                for there, here in _runs(self.length - part.shape[2], self.length, layer.ring):
                    store[:, :, there] = part[:, :, here]
            if frees:
                source.keys, source.values = (part[:, :, :0].clone() for part in pair)
        self._write_tables()

    def give_back(self, given: Any, length: int) -> None:
        """Keys past `length` are dropped, but the states must not have gone past it."""
        self.states.give_back(given, length)
        for index, layer in self._layers.items():
            target = given.layers[index]
            first = max(length - (layer.window - 1), 0) if layer.window else 0
            runs = [there for there, _ in _runs(first, length, layer.ring)] or [slice(0)]
            target.keys, target.values = (
                torch.cat([store[:, :, run] for run in runs], 2)
                for store in layer.as_given(target.keys.shape[3])
            )
            if layer.window:
                target.cumulative_length = length

    def grow(self, capacity: int) -> None:
        """A ring that is not yet as long as its window has not wrapped."""
        self.capacity = capacity
        for layer in self._layers.values():
            more = min(layer.window or capacity, capacity) - layer.ring
            if more > 0:
                layer.stores = [
                    torch.nn.functional.pad(each, (0, 0, 0, more)) for each in layer.stores
                ]
        self._tables = {}
        self._write_tables()

    def _write_tables(self) -> None:
        if not self._layers:
            return
        batch, given = self._is_seen.shape
        device = self.lengths.device
        rows, positions = (torch.arange(n, device=device) for n in (batch, self.capacity))
        for ring in {layer.ring for layer in self._layers.values()}:
            table = (rows[:, None] * ring + positions % ring).int()
            table[:, :given].masked_fill_(~self._is_seen, -1)
            self._tables.setdefault(ring, table).copy_(table)

    def pages(self, index: int) -> Pages:
        layer = self._layers[index]
        keys, *values = (store.flatten(1, 2).transpose(0, 1)[:, None] for store in layer.stores)
        return Pages(keys, values[0] if values else None, self._tables[layer.ring], self.lengths)
