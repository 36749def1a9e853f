"""Two builds in one race."""

import time

import pytest

from benchmarks.against import against
from benchmarks.results import OTHER_BUILD, OURS
from benchmarks.suites import SUITES
from benchmarks.suites.base import Bench

DELAY = 0.1


class SlowLinear:
    def __init__(self, package):
        self.package = package

    def __getattr__(self, name):
        return getattr(self.package, name)

    def linear(self, *arguments):
        time.sleep(DELAY)
        return self.package.linear(*arguments)


@pytest.mark.parametrize("slow", [OURS, OTHER_BUILD])
def test_each_build_is_timed_under_its_own_name_and_nothing_else_is(gk, slow):
    builds = {OURS: gk, OTHER_BUILD: gk, slow: SlowLinear(gk)}
    suite = against(builds[OTHER_BUILD], SUITES["four_bit"])
    row, _ = suite.run(Bench(builds[OURS], "cpu", smoke=True), suite.cases[0].shrunk())
    assert list(row.outcomes) == [OURS, OTHER_BUILD]
    assert row.times()[slow] >= 1e6 * DELAY
    assert (row.speed() < 1) == (slow == OURS)


def test_a_case_of_several_races_keeps_its_rows_and_compiles_no_peer(gk):
    bench, case = Bench(gk, "cpu", smoke=True), SUITES["scales"].cases[0].shrunk()
    rows = list(against(gk, SUITES["scales"]).run(bench, case))
    assert [row.case for row in rows] == [row.case for row in SUITES["scales"].run(bench, case)]
    assert all(row.speed() for row in rows)
    assert not against(gk, SUITES["dense"]).deep_gemm_products(case)
