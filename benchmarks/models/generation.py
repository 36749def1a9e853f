"""Times `generate` on whole models, and writes generation.json."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from tools.load import load_package

from ..peers_read import plain_read
from ..results import OURS, SMOKE_NOTE, Results, Row, SuiteResult
from ..timing import Outcome, describe, race
from . import whole
from .cases import MODELS, Model

SUITE = "generation"
PEER = "bf16, compiled"
BATCHES = (1, 32)
FORMATS = {"Qwen3-8B": ("bf16", "fp8", "int4"), "Qwen3-30B-A3B": ("fp8",)}
_READ_BYTES = 4 << 30


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.models.generation", description=__doc__
    )
    parser.add_argument("--no-peer", action="store_true", help="spare the minutes that it compiles")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="output folder")
    parser.add_argument("--smoke", action="store_true", help="tiny sizes; needs no GPU")
    options = parser.parse_args(arguments)
    if not options.smoke and not torch.cuda.is_available():
        parser.error("the benchmarks need a GPU; --smoke tries the harness without one")
    return options


class Timer:
    def __init__(self, smoke: bool) -> None:
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.smoke = smoke
        self.context, self.tokens = (8, 8) if smoke else (whole.CONTEXT, whole.NEW_TOKENS)

    def bytes_per_microsecond(self) -> float:
        memory = torch.randint(
            256, [1 << 20 if self.smoke else _READ_BYTES], dtype=torch.uint8, device=self.device
        )
        outcomes = race(plain_read(memory), 2, device=self.device).values()
        return memory.nbytes / min(each.microseconds for each in outcomes if each.microseconds)

    def peer(self, model: Any, batch: int) -> Outcome:
        """transformers compiles a model that has a static cache by itself."""
        prompt = whole.prompt_for(model, batch, self.context)
        try:
            for _ in range(2):
                speed = whole.speed_of(model, prompt, self.tokens, 1, cache_implementation="static")
        except Exception as exception:
            return Outcome(failure=describe(exception))
        finally:
            torch.compiler.reset()  # or the next batch would get code for any size
        return Outcome(speed.step_microseconds)

    def rows(self, gk: Any, case: Model, format: str, bandwidth: float) -> Iterator[Row]:
        model = whole.whole_model(case, self.device)
        if format != "bf16":
            gk.convert_model(model, format=format, verbose=False)
        report = gk.fuse_model(model, verbose=False)
        if report.left_alone:
            raise RuntimeError(str(report))
        for batch in BATCHES:
            prompt = whole.prompt_for(model, batch, self.context)
            error = whole.checked_error(model, prompt[:8])
            whole.speed_of(model, prompt, self.tokens, rounds=1)
            step, call = whole.speed_of(model, prompt, self.tokens)
            outcomes = {OURS: Outcome(step, error)}
            row = Row(f"{case.name}, {format}, batch {batch}", case.name, batch, outcomes, [PEER])
            row.facts["With the prompt"] = 1e6 * batch / call
            if size := whole.bytes_of_a_step(model, case, batch, self.context + self.tokens / 2):
                row.facts["Share of the limit"] = size / bandwidth / step
            yield row


def line(row: Row) -> str:
    rates = [f"{name} {1e6 * row.size / time:,.0f}" for name, time in row.times().items() if time]
    facts = [f"{name.lower()} {value:,.3f}" for name, value in row.facts.items()]
    return f"{row.case}: {'; '.join(rates + facts)}"


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    options.out.mkdir(parents=True, exist_ok=True)
    gk, timer = load_package(), Timer(options.smoke)
    suite = SuiteResult("Tokens per second through `generate`.")
    device = torch.cuda.get_device_name() if timer.device == "cuda" else "the CPU"
    versions = {"torch": str(torch.__version__), "transformers": transformers.__version__}
    results = Results(device, versions, [SMOKE_NOTE] * options.smoke, {SUITE: suite})
    bandwidth = timer.bytes_per_microsecond()
    print(f"{device} reads {bandwidth / 1e6:.2f} TB/s. {suite.description}", flush=True)
    for case in [case.shrunk() for case in MODELS] if options.smoke else MODELS:
        peers = {batch: {PEER: Outcome(failure="left out")} for batch in BATCHES}
        if not options.no_peer:
            model = whole.whole_model(case, timer.device)
            peers = {batch: {PEER: timer.peer(model, batch)} for batch in BATCHES}
            del model
        for format in FORMATS[case.name]:
            try:
                for row in timer.rows(gk, case, format, bandwidth):
                    row.outcomes |= peers[row.size]
                    suite.rows.append(row)
                    print(line(row), flush=True)
            except Exception as exception:
                suite.failures.append(f"{case.name}, {format}: {describe(exception)}")
                print(suite.failures[-1], flush=True)
            results.save(options.out / "generation.json")
    return int(suite.ours_failed())


if __name__ == "__main__":
    sys.exit(main())
