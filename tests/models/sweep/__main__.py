"""Checks every architecture of the installed transformers, or those named, on the CPU."""

import argparse
import collections
import json
import multiprocessing
import os
import resource
import signal
import sys
import warnings
from multiprocessing.connection import wait
from pathlib import Path

import torch

from tools.load import BUILD, load_package

from .. import support
from .check import AGREES, FAILURES, UNFINISHED, VERDICTS, Outcome, check
from .tiny import WIDTH, describe


def _work(gk, kind, options, pipe):
    signal.alarm(options.seconds)
    resource.setrlimit(resource.RLIMIT_DATA, (options.gigabytes << 30,) * 2)
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    try:
        pipe.send(check(gk, kind, width=options.width))
    except Exception as error:
        pipe.send(Outcome(kind, {"sweep": (UNFINISHED, describe(error))}, {}))


def _outcomes(gk, kinds, options):
    """Forks for each kind, which shares the imports and keeps a crash to itself."""
    context, waiting, running = multiprocessing.get_context("fork"), list(kinds), {}
    while waiting or running:
        while waiting and len(running) < options.jobs:
            kind, (reader, writer) = waiting.pop(0), context.Pipe(duplex=False)
            process = context.Process(target=_work, args=(gk, kind, options, writer))
            process.start()
            writer.close()
            running[reader] = kind, process
        for reader in wait(running):
            kind, process = running.pop(reader)
            try:
                yield reader.recv()
            except EOFError:
                process.join()
                late = process.exitcode == -signal.SIGALRM
                why = "out of time" if late else f"exit code {process.exitcode}"
                yield Outcome(kind, {"sweep": (UNFINISHED, why)}, {})
            process.join()


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.models.sweep", description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help="a model_type")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--out", type=Path, help="a JSON file for every outcome")
    parser.add_argument("--build", type=Path, default=BUILD)
    parser.add_argument("--width", type=int, default=WIDTH, help="the models' hidden size")
    parser.add_argument("--seconds", type=int, default=900, help="for each architecture")
    parser.add_argument("--gigabytes", type=int, default=8, help="for each architecture")
    options = parser.parse_args()

    os.environ["HF_HUB_OFFLINE"] = "1"
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    gk, transformers = load_package(build=options.build), support.transformers()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    known = list(transformers.CONFIG_MAPPING.keys())
    if unknown := set(options.kinds) - set(known):
        parser.error(f"transformers {transformers.__version__} lacks {sorted(unknown)}")
    check(gk, "llama")  # so that what is imported lazily is imported before the forks

    outcomes = []
    for outcome in _outcomes(gk, options.kinds or known, options):
        outcomes.append(outcome)
        if outcome.verdict != AGREES:
            print(outcome, flush=True)
    if options.out:
        rows = [{"verdict": outcome.verdict, **outcome._asdict()} for outcome in outcomes]
        options.out.write_text(json.dumps(rows, indent=1))
    counts = collections.Counter(outcome.verdict for outcome in outcomes)
    print(f"\n{len(outcomes):5} architectures of transformers {transformers.__version__}")
    for verdict in reversed(VERDICTS):
        print(f"{counts[verdict]:5} {verdict}")
    return any(counts[verdict] for verdict in FAILURES)


if __name__ == "__main__":
    sys.exit(main())
