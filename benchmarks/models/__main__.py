"""Times decoding and prefill through a few decoder layers, and writes models.md and models.json."""

from __future__ import annotations

import argparse
import functools
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from tools.load import load_package

from ..results import OURS, SMOKE_NOTE, Results, Row, SuiteResult
from ..timing import Contender, Outcome, describe, race
from .cases import Model, Step, selected
from .triton_peer import Compilers

SUITE = "decoders"
PEERS = ["bf16", "Triton"]
COLUMNS = [OURS, *PEERS, "stand-in"]
DECODE_CALLS = 4


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("--triton", type=Path, metavar="FOLDER", help="a finegrained-fp8 build")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="output folder")
    parser.add_argument("--compile-timeout", type=float, default=120, metavar="SECONDS")
    parser.add_argument("--smoke", action="store_true", help="tiny sizes; needs no GPU")
    options = parser.parse_args(arguments)
    if not options.smoke and not torch.cuda.is_available():
        parser.error("the benchmarks need a GPU; --smoke tries the harness without one")
    if options.triton and not (options.triton / "__init__.py").is_file():
        parser.error(f"--triton is {options.triton}, which holds no __init__.py")
    return options


def waiting(contender: Contender, calls: int) -> Contender:
    """An eager time runs until the GPU has finished."""

    def run(call: int) -> Any:
        result = contender.run(call)
        if call == calls - 1 and result.is_cuda:
            torch.cuda.synchronize()
        return result

    return Contender(run, contender.check)


def timed_rows(
    label: str, step: Step, contenders: dict[str, Contender], calls: int, device: str
) -> Iterator[Row]:
    def row(mode: str, outcomes: dict[str, Outcome]) -> Row:
        return Row(f"{label}, {step}", mode, step.tokens, outcomes, PEERS)

    if device == "cuda":
        yield row("graph", race(contenders, calls))
    eager = {name: waiting(contender, calls) for name, contender in contenders.items()}
    yield row("eager", race(eager, calls, device=device, graphs=False, rounds=5))


def table_line(row: Row) -> str:
    times = row.times()
    rates = [f"{1e6 * row.size / t:,.0f}" if (t := times[name]) else "failed" for name in COLUMNS]
    ours = times[OURS]
    speeds = [f"{t / ours:.2f}" if ours and (t := times[name]) else "" for name in PEERS]
    return f"| {' | '.join([row.case, row.bucket, *rates, *speeds])} |"


def report(results: Results) -> list[str]:
    suite = results.suites[SUITE]
    titles = ["Step", "Mode", *COLUMNS, *(f"over {name}" for name in PEERS)]
    failures: dict[tuple[str, str], str] = {}
    for row in suite.rows:
        for name, outcome in row.outcomes.items():
            if outcome.failure:
                failures.setdefault((name, outcome.failure), f"{row.case}, {row.bucket}")
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    return [
        f"{suite.description} {results.device}, {versions}.",
        *results.notes,
        "",
        f"| {' | '.join(titles)} |",
        "|---" * len(titles) + "|",
        *map(table_line, suite.rows),
        "",
        *(f"- {name}, first in {where}: {why}" for (name, why), where in failures.items()),
        *(f"- {failure}" for failure in suite.failures),
    ]


def run(options: argparse.Namespace, compilers: Compilers | None) -> Results:
    from . import decoders  # importing transformers takes seconds, which the compilers can use

    start, gk = time.monotonic(), load_package()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    versions = {"torch": str(torch.__version__), "transformers": decoders.transformers.__version__}
    suite = SuiteResult(f"Tokens per second through {options.layers} decoder layers.")
    name = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    results = Results(name, versions, suites={SUITE: suite})
    if options.smoke:
        results.notes.append(SMOKE_NOTE)

    def save() -> None:
        suite.seconds = time.monotonic() - start
        results.save(options.out / "models.json")
        (options.out / "models.md").write_text("\n".join(report(results)) + "\n")

    @functools.cache
    def triton_or_failure() -> Any:
        try:
            if compilers is None:
                raise FileNotFoundError("no folder was given with --triton")
            package, note = compilers.finish()
        except Exception as exception:
            return exception
        results.notes.append(note)
        print(f"{note} Ready after {time.monotonic() - start:.0f} s.", flush=True)
        return package

    def triton() -> Any:
        if isinstance(outcome := triton_or_failure(), Exception):
            raise outcome
        return outcome

    cases, steps = selected(options.smoke)
    prepared: list[tuple[Model, Step, int, Any, tuple[Any, Any]]] = []
    for case in cases:
        try:
            plain = decoders.plain_model(case, options.layers, device)
            models = decoders.fp8_models(gk, plain)
            for step in steps:
                calls = DECODE_CALLS if step.context else 1
                prepared.append(
                    (case, step, calls, decoders.Workload(plain, case, step, calls), models)
                )
        except Exception as exception:
            suite.failures.append(f"{case.name}: {describe(exception)}")
    for case, step, calls, workload, models in prepared:
        try:
            contenders = workload.contenders(gk, *models, triton)  # waits for the compilers
            for row in timed_rows(case.name, step, contenders, calls, device):
                suite.rows.append(row)
                print(table_line(row), flush=True)
                save()
        except Exception as exception:
            suite.failures.append(f"{case.name}, {step}: {describe(exception)}")
    save()
    return results


def main(arguments: list[str] | None = None) -> int:
    """Fails if the package did; a peer's failure is only reported."""
    options = parse(arguments)
    options.out.mkdir(parents=True, exist_ok=True)
    os.environ["TRANSFORMERS_DISABLE_DEEPGEMM_LINEAR"] = "1"
    compilers = options.triton and Compilers(options.triton, options.smoke, options.compile_timeout)
    torch.manual_seed(0)
    try:
        with torch.no_grad():
            results = run(options, compilers)
    finally:
        if compilers:
            compilers.stop()
    print("", *report(results), sep="\n")
    return int(results.suites[SUITE].ours_failed())


if __name__ == "__main__":
    sys.exit(main())
