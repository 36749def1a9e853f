"""Races the package against its peers, and writes results.json, results.md and speed.png."""

from __future__ import annotations

import argparse
import re
import sys
import time
from pathlib import Path
from typing import Any

import torch

from tools.load import load_package

from . import report
from .against import against
from .results import SMOKE_NOTE, Results, SuiteResult
from .suites import SUITES
from .suites.base import Bench, Suite
from .timing import describe
from .warm_up import WarmUp


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"default: all of {', '.join(SUITES)}")
    parser.add_argument("--skip", nargs="+", default=[], metavar="SUITE", help="leave these out")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="output folder")
    parser.add_argument("--filter", default="", help="keep the cases that match, as '^(1|16)x'")
    parser.add_argument("--against", type=Path, metavar="FOLDER", help="race only this other build")
    parser.add_argument("--runs", type=int, default=1, metavar="N", help="the median of N runs")
    parser.add_argument("--verbose", action="store_true", help="print every case's times")
    parser.add_argument("--warm-up-timeout", type=float, default=120, metavar="SECONDS")
    parser.add_argument("--smoke", action="store_true", help="tiny sizes; needs no GPU")
    options = parser.parse_args(arguments)
    if unknown := {*options.suites, *options.skip} - set(SUITES):
        parser.error(f"no suite named {', '.join(sorted(unknown))}; there are {', '.join(SUITES)}")
    if options.runs < 1:
        parser.error("--runs must be at least 1")
    if not options.smoke and not torch.cuda.is_available():
        parser.error("the benchmarks need a GPU; --smoke tries the harness without one")
    return options


def select(options: argparse.Namespace) -> dict[str, list[Any]]:
    """The cases of each suite, those first that can run while DeepGEMM compiles."""
    selected = {}
    for name in sorted(options.suites or SUITES, key=lambda name: SUITES[name].waits_for_warm_up):
        cases = [case for case in SUITES[name].cases if re.search(options.filter, str(case))]
        if options.smoke:
            cases = list(dict.fromkeys(case.shrunk() for case in cases))
        if cases and name not in options.skip:
            selected[name] = cases
    return selected


def run_suite(suite: Suite[Any], cases: list[Any], bench: Bench, result: SuiteResult) -> None:
    start = time.monotonic()
    for case in cases:
        try:
            result.rows += suite.run(bench, case)
        except Exception as exception:
            result.failures.append(f"{case}: {describe(exception)}")
    result.seconds = time.monotonic() - start


def run(options: argparse.Namespace, selected: dict[str, list[Any]], warm_up: WarmUp) -> Results:
    torch.manual_seed(0)
    backend = "cuda" if torch.cuda.is_available() else "cpu"
    bench = Bench(load_package(), backend, options.smoke, options.runs)
    device = torch.cuda.get_device_name() if bench.device == "cuda" else "the CPU"
    results = Results(device, {"torch": str(torch.__version__)})
    if options.smoke:
        results.notes.append(SMOKE_NOTE)
    other = options.against and load_package(build=options.against.resolve())
    if other:
        results.notes.append(f"Build {bench.gk.__name__} against {other.__name__}.")
    print(device, *results.notes, sep="\n", flush=True)
    for name, cases in selected.items():
        suite = against(other, SUITES[name]) if other else SUITES[name]
        if suite.waits_for_warm_up:
            for problem in warm_up.finish():
                results.notes.append(problem)
                print(problem, flush=True)
        result = SuiteResult(suite.description, beside_warm_up=warm_up.running(), runs=options.runs)
        run_suite(suite, cases, bench, result)
        results.suites[name] = result
        for peer, module in (("DeepGEMM", "deep_gemm"), ("FlashInfer", "flashinfer")):
            if module in sys.modules:
                results.versions[peer] = sys.modules[module].__version__
        results.save(options.out / "results.json")
        lines = report.summary(result)[2:] + report.failures(result)
        if options.verbose or any(row.facts for row in result.rows):
            lines = report.details(result) + lines
        print(f"{name} ({result.seconds:.1f} s)", *lines, sep="\n", flush=True)
    results.suites = {name: results.suites[name] for name in SUITES if name in results.suites}
    return results


def main(arguments: list[str] | None = None) -> int:
    """Fails if the package did; a peer's failure is only reported."""
    options = parse(arguments)
    selected = select(options)
    if not selected:
        sys.exit(f"no case matches --filter {options.filter!r}")
    options.out.mkdir(parents=True, exist_ok=True)
    products = (
        product
        for name, cases in selected.items()
        for case in cases
        for product in SUITES[name].deep_gemm_products(case)
    )
    needs_deep_gemm = torch.cuda.is_available() and not options.against
    warm_up = WarmUp(products if needs_deep_gemm else (), options.warm_up_timeout)
    try:
        results = run(options, selected, warm_up)
    finally:
        warm_up.stop()
    results.save(options.out / "results.json")
    report.write(Results.load(options.out / "results.json"), options.out)
    print(f"Tables, JSON and plot are in {options.out}")
    return int(any(suite.ours_failed() for suite in results.suites.values()))


if __name__ == "__main__":
    sys.exit(main())
