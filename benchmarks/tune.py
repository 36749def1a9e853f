"""Times every plan that the planner weighs, and reports how far its pick is from the best."""

from __future__ import annotations

import argparse
import json
import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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
from .timing import Contender, race

_FINALISTS = 6
_LONG_PRODUCT = 3e10  # multiplications; three such calls are long enough to time


@dataclass(frozen=True)
class Product:
    name: str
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
    for name, pick in zip(("gate and up", "down"), picks, strict=True):
        own = [plan for plan in plans if ("gated" in plan) == ("gated" in pick)]
        yield Product(
            f"{case} {name}",
            lambda call: bench.gk.moe(*arguments),
            check,
            2,
            pick,
            [plan for plan in own if is_plausible(plan, rows, grouped=True)],
            bench.l2_flush(),
        )


def time_plans(gk: Any, product: Product, plans: Iterable[str], rounds: int) -> dict[str, float]:
    """Microseconds by plan, the fastest first. A plan that fails is printed and left out."""

    def contender(plan: str) -> Contender:
        def run(call: int) -> Tensor:
            with gk._tuning.forced(f"{plan};auto"):
                return product.run(call)

        return Contender(run, product.check)

    contenders = {plan: contender(plan) for plan in plans}
    outcomes = race(contenders, product.calls, before=product.before, rounds=rounds)
    times = {}
    for plan, outcome in outcomes.items():
        if outcome.microseconds is None:
            print(f"{product.name} {plan}: {outcome.failure}", flush=True)
        else:
            times[plan] = round(outcome.microseconds, 3)
    return dict(sorted(times.items(), key=lambda item: item[1]))


def tune(gk: Any, product: Product) -> dict[str, Any]:
    """The least of many noisy times is too low, so the leaders race the pick once more."""
    times = time_plans(gk, product, product.candidates, rounds=3)
    finals = time_plans(gk, product, {product.pick, *list(times)[:_FINALISTS]}, rounds=7)
    best = next(iter(finals))
    loss = finals[product.pick] / finals[best] - 1
    print(f"{product.name:20} {finals[best]:8.2f} us  pick +{loss:5.1%}  {best}", flush=True)
    return {
        "case": product.name,
        "pick": product.pick,
        "loss": loss,
        "times": times,
        "finals": finals,
    }


def products(bench: Bench, pattern: str) -> Iterator[Product]:
    for shape in (*shapes.DENSE, *shapes.MODELS):
        if re.search(pattern, str(shape)):
            yield dense_product(bench, shape)
    for case in shapes.GROUPED:
        if re.search(pattern, str(case)):
            yield grouped_product(bench, case)
    for layer in shapes.MOE:
        if re.search(pattern, str(layer)):
            yield from moe_products(bench, layer)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tune", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="output folder")
    parser.add_argument("--filter", default="", help="keep the cases that match, as '^(1|16)x'")
    options = parser.parse_args()
    torch.manual_seed(0)
    bench = Bench(load_package("cuda"))
    options.out.mkdir(parents=True, exist_ok=True)
    losses = []
    with (options.out / "plans.jsonl").open("w") as file:
        for product in products(bench, options.filter):
            record = tune(bench.gk, product)
            losses.append(record["loss"])
            print(json.dumps(record), file=file, flush=True)
    print(
        f"{torch.cuda.get_device_name()}: over {len(losses)} products the pick is "
        f"{statistics.mean(losses):.1%} slower than the best plan, and {max(losses):.1%} at worst"
    )


if __name__ == "__main__":
    main()
