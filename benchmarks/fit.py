"""Refits the planner's constants to a sweep of `python -m benchmarks.tune`; needs no GPU."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import scipy.optimize

from .cost_model import TABLE, CostModel, read_constants, write_constants
from .sweep import Sweep, Timed

_HELD_OUT_EVERY = 4
# A plan whose estimate is this much above the best one's is picked 1 / e times as often.
_SOFTNESS = 0.01
# The price of moving a constant by a factor of e, in the regret of one product. It keeps those
# that the sweep says little about where they are.
_STIFFNESS = 0.03
_LARGEST_FACTOR = 4.0
_ITERATIONS = 40


class Regret:
    """How much slower than the best timed plan the picks are. Only the latest one of a model works.

    A sweep leaves out hopeless plans. Each counts as the slowest that was timed.
    """

    def __init__(self, model: CostModel, products: Sequence[Timed]) -> None:
        self._model = model
        self._choices = model.select(product.request for product in products)
        self._sizes = [len(choices) for choices in self._choices]
        self._starts = np.cumsum([0, *self._sizes[:-1]])
        losses = []
        for product, choices in zip(products, self._choices, strict=True):
            if unknown := product.times.keys() - set(choices):
                raise ValueError(f"{product.case}: the planner no longer offers {min(unknown)}")
            best, worst = min(product.times.values()), max(product.times.values())
            losses += [product.times.get(choice, worst) / best - 1 for choice in choices]
        self._losses = np.array(losses)

    def picks(self, constants: Mapping[str, float]) -> list[tuple[str, float]]:
        """For each product, the pick and its regret."""
        estimates = np.split(self._model.estimate(constants), self._starts[1:])
        return [
            (choices[own.argmin()], float(self._losses[start + own.argmin()]))
            for choices, own, start in zip(self._choices, estimates, self._starts, strict=True)
        ]

    def smoothed(self, constants: Mapping[str, float]) -> float:
        """The sum of the regrets if close estimates shared the pick, which gives it a gradient.

        Each counts by its logarithm, so that a few very slow plans do not outweigh the rest.
        """
        logs = np.log(np.maximum(self._model.estimate(constants), 1e-3))
        least = np.repeat(np.minimum.reduceat(logs, self._starts), self._sizes)
        odds = np.exp((least - logs) / _SOFTNESS)
        weighted = np.add.reduceat(odds * np.log1p(self._losses), self._starts)
        return float((weighted / np.add.reduceat(odds, self._starts)).sum())


def split(products: Sequence[Timed]) -> tuple[list[Timed], list[Timed]]:
    """Those to fit and those held out: whole layers, as one layer's products are much alike."""
    layers = sorted({product.request[1:] for product in products})
    held = layers[1::_HELD_OUT_EVERY]
    if not held:
        raise ValueError("the sweep has fewer than two layers, so none can be held out")
    return (
        [product for product in products if product.request[1:] not in held],
        [product for product in products if product.request[1:] in held],
    )


def fit(regret: Regret, start: Mapping[str, float]) -> dict[str, float]:
    """Moves the constants' logarithms, and rounds the result as the table will hold it."""

    def moved(steps: np.ndarray) -> dict[str, float]:
        return dict(zip(start, np.exp(steps) * list(start.values()), strict=True))

    limit = np.log(_LARGEST_FACTOR)
    result = scipy.optimize.minimize(
        lambda steps: regret.smoothed(moved(steps)) + _STIFFNESS * steps @ steps,
        np.zeros(len(start)),
        method="L-BFGS-B",
        bounds=[(-limit, limit)] * len(start),
        options={"maxiter": _ITERATIONS, "ftol": 1e-4},
    )
    return {name: float(f"{value:.3g}") for name, value in moved(result.x).items()}


def _report(title: str, products: Sequence[Timed], picks: Sequence[tuple[str, float]]) -> float:
    regrets = [regret for _, regret in picks]
    untimed = sum(pick not in each.times for each, (pick, _) in zip(products, picks, strict=True))
    mean = float(np.mean(regrets))
    print(f"{title:18}{len(picks):9}{mean:13.2%}{max(regrets):8.1%}{untimed:15}")
    return mean


def refit(model: CostModel, sweep: Sweep, table: Path, write: bool) -> bool:
    """Whether the held-out picks improved. The table changes only if they did."""
    if sweep.sms != model.sms:
        raise ValueError(f"{sweep.device} has {sweep.sms} SMs; the fit assumes {model.sms}")
    fitted, held_out = split(sweep.products)
    before = read_constants(table)
    picks = Regret(model, sweep.products).picks(before)
    same = sum(pick == each.pick for each, (pick, _) in zip(sweep.products, picks, strict=True))
    print(f"{sweep.device}: the table gives {same} of the {len(picks)} recorded picks")
    after = fit(Regret(model, fitted), before)

    print(f"{'':18}{'products':>9}{'mean regret':>13}{'worst':>8}{'untimed picks':>15}")
    for name, products in (("fitted", fitted), ("held out", held_out)):
        regret = Regret(model, products)
        old = _report(f"{name}, before", products, regret.picks(before))
        new = _report(f"{name}, after", products, regret.picks(after))
    if new >= old:
        print("The held-out picks are no better, so the table stays.")
    elif write:
        write_constants(table, after)
        print(f"Wrote {table}")
    return new < old


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fit", description=__doc__)
    parser.add_argument("record", type=Path, help="a sweep.jsonl")
    parser.add_argument("--write", action="store_true", help=f"rewrite {TABLE.name}, if better")
    options = parser.parse_args(arguments)
    try:
        sweep = Sweep.load(options.record)
        refit(CostModel(), sweep, TABLE, options.write)
    except (OSError, ValueError) as error:
        sys.exit(f"{options.record}: {error}")


if __name__ == "__main__":
    main()
