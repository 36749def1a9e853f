"""The refit, on sweeps of an imagined GPU that obeys the cost model with other constants."""

import contextlib
import math
import shutil
import time
from types import SimpleNamespace

import pytest

from benchmarks import tune
from benchmarks.cost_model import TABLE, CostModel, read_constants, write_constants
from benchmarks.fit import Regret, refit, split
from benchmarks.shapes import MODEL_LAYERS
from benchmarks.suites.base import Bench
from benchmarks.sweep import Request, Sweep, Timed

REQUESTS = [
    *(Request(m, n, k) for n, k in MODEL_LAYERS for m in (3, 16, 48, 128, 300)),
    Request(128, 768, 2048, 128, gated=True),
]
PRESENT = read_constants(TABLE)
OTHER_GPU = PRESENT | {name: 4 * PRESENT[name] for name in ("kExchangeTime", "kUsualPerSplit")}


@pytest.fixture(scope="module")
def model():
    return CostModel()


@pytest.fixture
def table(tmp_path):
    return shutil.copy(TABLE, tmp_path / TABLE.name)


def sweep_of(model, constants):
    sweep = Sweep("imagined", model.sms)
    for request in REQUESTS:
        [choices] = model.select([request])
        times = dict(zip(choices, model.estimate(constants).tolist(), strict=True))
        pick = choices[model.estimate(PRESENT).argmin()]
        sweep.products.append(Timed(str(request), request, pick, times))
    return sweep


def test_a_refit_lowers_the_regret_on_layers_that_it_did_not_see(model, table, tmp_path):
    sweep_of(model, OTHER_GPU).save(tmp_path / "sweep.jsonl")
    sweep = Sweep.load(tmp_path / "sweep.jsonl")
    fitted, held_out = split(sweep.products)
    assert not {each.request[1:] for each in fitted} & {each.request[1:] for each in held_out}

    assert refit(model, sweep, table, write=True)
    after = sum(regret for _, regret in Regret(model, held_out).picks(read_constants(table)))
    assert after < sum(product.regret() for product in held_out) / 2


def test_constants_that_cannot_be_bettered_stay(model, table):
    sweep = sweep_of(model, PRESENT)
    del sweep.products[10:]
    assert not refit(model, sweep, table, write=True)
    assert table.read_text() == TABLE.read_text()


def test_the_table_is_as_the_fit_writes_it(table):
    write_constants(table, PRESENT)
    assert table.read_text() == TABLE.read_text()
    assert len(PRESENT) == TABLE.read_text().count(" = ") and min(PRESENT.values()) > 0


def test_a_sweep_of_another_gpu_or_catalog_is_refused(model, table):
    sweep = sweep_of(model, PRESENT)
    with pytest.raises(ValueError, match="114 SMs"):
        refit(model, Sweep("PCIe", 114, sweep.products), table, write=True)
    sweep.products[0].times["a-dropped-kernel"] = 1.0
    with pytest.raises(ValueError, match="no longer offers a-dropped-kernel"):
        refit(model, sweep, table, write=True)


@pytest.mark.parametrize(("end", "cases"), [(math.inf, ["first", "second"]), (0, ["first"])])
def test_a_sweep_skips_what_fails_and_stops_in_time(tmp_path, end, cases):
    delays, now = {"slow blocks=8 splits=1": 0.02, "fast blocks=16 splits=2": 0}, []

    def forced(text):
        now[:] = [text.removesuffix(";auto")]
        return contextlib.nullcontext()

    def product(name, pick):
        def run(call):
            time.sleep(delays[now[0]])

        return tune.Product(name, REQUESTS[0], run, lambda result: 0.0, 1, pick, [*delays, "bad"])

    bench = Bench(SimpleNamespace(_tuning=SimpleNamespace(forced=forced)), "cpu")
    slow, fast = delays
    pending = [product("first", slow), product("broken", "bad"), product("second", fast)]
    tune.record(bench, pending, Sweep("imagined", 132), tmp_path / "sweep.jsonl", end)
    products = Sweep.load(tmp_path / "sweep.jsonl").products
    assert [each.case for each in products] == cases
    first = products[0]
    assert first.times.keys() == {"slow splits=1", "fast splits=2"}
    assert first.request == REQUESTS[0] and first.pick == "slow splits=1" and first.regret() > 0
