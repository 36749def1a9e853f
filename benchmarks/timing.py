"""Times contenders side by side: a CUDA graph each, replayed in interleaved rounds."""

from __future__ import annotations

import contextlib
import functools
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

ROUNDS = 7
DENSE_CALLS = 16
GROUPED_CALLS = 4
_HEAD_START_CYCLES_PER_GRAPH = 100_000
_LONGEST_REST_SECONDS = 0.25

# Gets the call's number in its graph, by which it picks a copy of the weights.
Run = Callable[[int], Any]


@dataclass(frozen=True)
class Contender:
    run: Run
    # Gets the result of `run(0)`. Returns its error, or raises if that is too large.
    check: Callable[[Any], float] | None = None


@dataclass
class Outcome:
    microseconds: float | None = None
    error: float | None = None
    failure: str | None = None


def in_turn(weights: Sequence[Any], multiply: Callable[[Any], Any]) -> Run:
    return lambda call: multiply(weights[call % len(weights)])


def describe(exception: BaseException) -> str:
    return f"{type(exception).__name__}: {' '.join(str(exception).split())[:300]}"


def race(
    contenders: Mapping[str, Contender | Run],
    calls: int = DENSE_CALLS,
    *,
    before: Callable[[], object] | None = None,
    rounds: int = ROUNDS,
    runs: int = 1,
    device: str = "cuda",
    graphs: bool = True,
) -> dict[str, Outcome]:
    """The median time per call of each contender. One that fails gets a reason instead.

    The rounds are timed `runs` times on the same graphs, for the median of the runs' medians.
    `before` runs ahead of every call, and the time that it takes alone is subtracted. Without
    `graphs`, and on the CPU, the figure is the host's time.
    """
    on_gpu = device == "cuda"
    clock = _GraphClock() if on_gpu and graphs else _HostClock(on_gpu)
    outcomes = {name: Outcome() for name in contenders}
    batches: dict[str | None, Callable[[], None]] = {}

    def repeated(run: Run) -> Callable[[], None]:
        def batch() -> None:
            for call in range(calls):
                if before is not None:
                    before()
                run(call)

        return clock.prepare(batch)

    with clock.context():
        if before is not None:
            before()
            batches[None] = repeated(lambda call: None)
        for name, entry in contenders.items():
            contender = entry if isinstance(entry, Contender) else Contender(entry)
            try:
                outcomes[name].error = _run_once(contender)
                batches[name] = repeated(contender.run)
            except Exception as exception:
                outcomes[name].failure = describe(exception)
        shuffler = random.Random(0)
        medians = [_medians(clock, batches, rounds, shuffler) for _ in range(runs)]

    for name, outcome in outcomes.items():
        if name in batches:
            own = (run[name] - run.get(None, 0.0) for run in medians)
            outcome.microseconds = statistics.median(own) / calls
    if on_gpu:
        batches.clear()
        torch.cuda.empty_cache()  # a dead graph's memory is not reused until then
    return outcomes


def _medians(
    clock: _GraphClock | _HostClock,
    batches: Mapping[str | None, Callable[[], None]],
    rounds: int,
    shuffler: random.Random,
) -> dict[str | None, float]:
    """One run: the median time of each batch."""
    names = list(batches)
    # A power-limited card slows down after a hungry contender, so each round has its own order.
    order = [name for _ in range(rounds) for name in shuffler.sample(names, len(names))]
    for batch in batches.values():
        batch()
    times = list(zip(order, clock.measure([batches[name] for name in order]), strict=True))
    return {name: statistics.median(t for owner, t in times if owner == name) for name in names}


def _run_once(contender: Contender) -> float | None:
    result = contender.run(0)
    return None if contender.check is None else contender.check(result)


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


class _GraphClock:
    def context(self) -> contextlib.AbstractContextManager[Any]:
        torch.cuda.synchronize()
        return torch.cuda.stream(_capture_stream())

    def prepare(self, batch: Callable[[], None]) -> Callable[[], None]:
        # `torch.cuda.graph` would empty the allocator's cache for every graph.
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        try:
            batch()
        finally:
            graph.capture_end()
        return graph.replay

    def measure(self, batches: list[Callable[[], None]]) -> list[float]:
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(len(batches) + 1)]
        # The GPU idles while the host fills the queue, so that no launch latency is timed.
        torch.cuda._sleep(_HEAD_START_CYCLES_PER_GRAPH * len(marks))
        marks[0].record()
        for batch, mark in zip(batches, marks[1:], strict=True):
            batch()
            mark.record()
        torch.cuda.synchronize()
        # Lets the clock recover, or the next race would see it change midway.
        time.sleep(min(2e-3 * marks[0].elapsed_time(marks[-1]), _LONGEST_REST_SECONDS))
        return [1e3 * marks[i].elapsed_time(marks[i + 1]) for i in range(len(batches))]


@dataclass
class _HostClock:
    on_gpu: bool

    def context(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def prepare(self, batch: Callable[[], None]) -> Callable[[], None]:
        return batch

    def measure(self, batches: list[Callable[[], None]]) -> list[float]:
        times = []
        for batch in batches:
            if self.on_gpu:
                torch.cuda.synchronize()
            start = time.perf_counter()
            batch()
            times.append(1e6 * (time.perf_counter() - start))
        return times
