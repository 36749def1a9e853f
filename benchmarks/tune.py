"""Times every plan that the planner weighs, and records the sweep for `benchmarks.fit`."""

from __future__ import annotations

import argparse
import math
import random
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from tests.support.reference import E4M3
from tools.load import load_package

from . import shapes
from .checks import dense_check, grouped_check
from .operands import rotation_calls
from .shapes import Dense, Grouped, Moe
from .suites.base import Bench
from .suites.moe import moe_call
from .sweep import Request, Sweep, Timed, choice_of
from .timing import Contender, describe, race

_FINALISTS = 6
_LONG_PRODUCT = 3e10  # multiplications; three such calls are long enough to time


@dataclass(frozen=True)
class Product:
    name: str
    request: Request
    run: Callable[[int], Tensor]
    check: Callable[[Tensor], float]
    calls: int
    pick: str
    candidates: Sequence[str]
    before: Callable[[], object] | None = None


def settings(plan: str) -> dict[str, int]:
    """The numbers in a plan's text, with its tile as `tokens` and `weights`."""
    found = {key: int(value) for key, value in re.findall(r"(\w+)=(\d+)", plan)}
    found["tokens"], found["weights"] = map(int, re.findall(r"-(\d+)x(\d+)", plan)[0])
    return found


def is_plausible(plan: str, rows: int, grouped: bool = False) -> bool:
    """Leaves out plans that are too slow to be worth the GPU's time."""
    plan_has = settings(plan)
    tokens, blocks = plan_has["tokens"], plan_has["blocks"]
    if not min(rows, 512) / 4 <= tokens <= max(2.7 * rows, 64 if grouped else 16):
        return False
    if plan_has.get("splits", 1) > 1:
        return 48 <= blocks <= 140 * max(plan_has["share"], 4 if grouped else 2)
    return "pairing=weights" not in plan or rows > tokens


def dense_product(bench: Bench, shape: Dense) -> Product:
    a, weights = bench.activations(shape.m, shape.k), bench.weights(shape.n, shape.k)
    is_long = shape.m * shape.n * shape.k > _LONG_PRODUCT
    return Product(
        str(shape),
        Request(*shape),
        lambda call: bench.gk.gemm(a, weights[call % len(weights)]),
        dense_check(a, weights[0]),
        3 if is_long else rotation_calls(len(weights)),
        bench.gk.plan(a, weights[0]),
        [
            plan
            for plan in bench.gk._tuning.candidates(a, weights[0])
            if is_plausible(plan, shape.m)
        ],
    )


def grouped_product(bench: Bench, case: Grouped) -> Product:
    counts = case.counts()
    offsets = torch.tensor(counts).cumsum(0).int().to(bench.device)
    a = bench.activations(sum(counts), case.k)
    b = bench.scaled(bench.pooled([(case.groups, case.n, case.k)], E4M3)[0])
    plans = bench.gk._tuning.candidates(a, b, offsets=offsets)
    return Product(
        str(case),
        Request(sum(counts), case.n, case.k, case.groups),
        lambda call: bench.gk.grouped_gemm(a, b, offsets),
        grouped_check(a, b, counts),
        2,
        bench.gk.plan(a, b, offsets=offsets),
        [plan for plan in plans if is_plausible(plan, case.rows, grouped=True)],
        bench.l2_flush(),
    )


def moe_products(bench: Bench, case: Moe) -> Iterator[Product]:
    """Each of the layer's two products, timed as part of the whole layer."""
    arguments, check = moe_call(bench, case)
    picks, plans = bench.gk._tuning.moe_plans(*arguments)
    rows = max(case.counts())
    slots = case.tokens * case.top_k
    requests = {
        "gate and up": Request(slots, case.inner, case.hidden, case.experts, gated=True),
        "down": Request(slots, case.hidden, case.inner, case.experts),
    }
    for (name, request), pick in zip(requests.items(), picks, strict=True):
        own = [plan for plan in plans if ("gated" in plan) == ("gated" in pick)]
        yield Product(
            f"{case} {name}",
            request,
            lambda call: bench.gk.moe(*arguments),
            check,
            2,
            pick,
            [plan for plan in own if is_plausible(plan, rows, grouped=True)],
            bench.l2_flush(),
        )


def time_plans(
    bench: Bench, product: Product, plans: Iterable[str], rounds: int
) -> dict[str, float]:
    """Microseconds by plan, the fastest first. A plan that fails is printed and left out."""

    def contender(plan: str) -> Contender:
        def run(call: int) -> Tensor:
            with bench.gk._tuning.forced(f"{plan};auto"):
                return product.run(call)

        return Contender(run, product.check)

    contenders = {plan: contender(plan) for plan in plans}
    outcomes = race(
        contenders, product.calls, before=product.before, rounds=rounds, device=bench.device
    )
    times = {}
    for plan, outcome in outcomes.items():
        if outcome.microseconds is None:
            print(f"{product.name} {plan}: {outcome.failure}", flush=True)
        else:
            times[plan] = outcome.microseconds
    return dict(sorted(times.items(), key=lambda item: item[1]))


def tune(bench: Bench, product: Product) -> Timed:
    """The least of many noisy times is too low, so the leaders race the pick once more."""
    times = time_plans(bench, product, {product.pick, *product.candidates}, rounds=3)
    finals = time_plans(bench, product, {product.pick, *list(times)[:_FINALISTS]}, rounds=7)
    best = next(iter(finals))
    loss = finals[product.pick] / finals[best] - 1
    print(f"{product.name:20} {finals[best]:8.2f} us  pick +{loss:5.1%}  {best}", flush=True)
    # The clock may differ between the races. No other plan may pass the winner of the finals.
    drift = statistics.median(finals[plan] / times[plan] for plan in finals)
    times = {plan: max(took * drift, finals[best]) for plan, took in times.items()} | finals
    by_choice = {choice_of(plan): took for plan, took in times.items()}
    return Timed(product.name, product.request, choice_of(product.pick), by_choice)


def products(bench: Bench, pattern: str) -> Iterator[Product]:
    """In a shuffled order, so that a sweep that is cut short is a fair sample."""
    cases = [*shapes.FIT_DENSE, *shapes.FIT_GROUPED, *shapes.FIT_MOE]
    random.Random(0).shuffle(cases)
    for case in cases:
        if not re.search(pattern, str(case)):
            continue
        if isinstance(case, Dense):
            yield dense_product(bench, case)
        elif isinstance(case, Grouped):
            yield grouped_product(bench, case)
        elif isinstance(case, Moe):
            yield from moe_products(bench, case)


def record(bench: Bench, pending: Iterable[Product], sweep: Sweep, path: Path, end: float) -> None:
    """Saves after each product, and starts none after `end` on the monotonic clock."""
    for product in pending:
        try:
            sweep.products.append(tune(bench, product))
        except Exception as exception:
            print(f"{product.name} is left out: {describe(exception)}", flush=True)
        sweep.save(path)
        if time.monotonic() > end:
            break


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tune", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="output folder")
    parser.add_argument("--filter", default="", help="keep the cases that match, as '^(1|16)x'")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no product later")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("a sweep needs a GPU")
    end = time.monotonic() + options.seconds
    torch.manual_seed(0)
    bench, device = Bench(load_package("cuda")), torch.cuda.get_device_properties(0)
    sweep, path = Sweep(device.name, device.multi_processor_count), options.out / "sweep.jsonl"
    options.out.mkdir(parents=True, exist_ok=True)
    record(bench, products(bench, options.filter), sweep, path, end)
    if not sweep.products:
        sys.exit("no product was timed")
    losses = [product.regret() for product in sweep.products]
    print(
        f"{sweep.device}: over {len(losses)} products the pick is {statistics.mean(losses):.1%} "
        f"slower than the best plan, and {max(losses):.1%} at worst. The record is {path}"
    )


if __name__ == "__main__":
    main()
