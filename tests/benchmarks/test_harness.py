"""The benchmark harness: it must not time a wrong result, nor hide a failure."""

import pytest
import torch

from benchmarks import report, timing
from benchmarks.__main__ import main, parse, select
from benchmarks.checks import dense_check
from benchmarks.peers import DeepGemmProduct, Padding
from benchmarks.peers_humming import Setting
from benchmarks.results import OURS, Results, Row, SuiteResult
from benchmarks.suites import SUITES
from benchmarks.timing import Contender, Outcome, race


def test_wrong_and_broken_contenders_are_reported_and_not_timed(data):
    a, b = data.normal((20, 64)), data.normal((64, 64))
    check = dense_check(a, b)
    contenders = {
        "right": Contender(lambda call: (a.float() @ b.float().t()).bfloat16(), check),
        "wrong": Contender(lambda call: a @ b, check),
        "broken": lambda call: 1 / 0,
    }
    right, wrong, broken = race(contenders, device=data.device).values()
    assert right.microseconds > 0 and 0 < right.error <= 2.5e-3 and right.failure is None
    assert wrong.microseconds is None and "wrong result" in wrong.failure
    assert broken.microseconds is None and "ZeroDivisionError" in broken.failure


def test_several_runs_check_once_and_give_the_median_of_their_medians(monkeypatch):
    runs = iter([[1.0, 2.0, 90.0], [3.0, 4.0, 90.0], [50.0, 60.0, 90.0]])
    monkeypatch.setattr(timing._HostClock, "measure", lambda self, batches: next(runs))
    checked = []
    contenders = {"only": Contender(lambda call: call, checked.append)}
    assert race(contenders, 2, rounds=3, runs=3, device="cpu")["only"].microseconds == 2.0
    assert checked == [0]


def test_the_number_of_runs_reaches_the_race_and_the_results(gk, tmp_path, monkeypatch):
    runs, medians = [], timing._medians
    monkeypatch.setattr(timing, "_medians", lambda *given: runs.append(1) or medians(*given))
    assert main(["--smoke", "linear", "--filter", "^1x", "--runs=3", f"--out={tmp_path}"]) == 0
    assert len(runs) == Results.load(tmp_path / "results.json").suites["linear"].runs == 3
    assert "median of 3 runs" in (tmp_path / "results.md").read_text()
    with pytest.raises(SystemExit):
        parse(["--smoke", "--runs=0"])


def test_speed_is_against_the_fastest_peer_at_its_best_setting():
    times = {OURS: 2.0, "first/on": 9.0, "first/off": 3.0, "second": 4.0, "context": 1.0}
    outcomes = {name: Outcome(time) for name, time in times.items()}
    ahead = Row("ahead", "all", 1, outcomes, ["first", "second"])
    behind = Row("behind", "all", 1, outcomes | {OURS: Outcome(8.0)}, ["first", "second"])
    assert (ahead.speed(), behind.speed()) == (1.5, 0.375)
    suite = SuiteResult("", [ahead, behind])
    assert report.summary(suite)[-1] == "| all | 2 of 2 | 0.75 | 0.38 | behind |"

    outcomes["first/off"] = Outcome(failure="no compiler")
    assert ahead.speed() == 2.0 and "a peer failed" in report.summary(suite)[-1]
    assert "no compiler" in report.failures(suite)[0]


@pytest.mark.parametrize(("layout", "starts"), [("contiguous", (0, 256)), ("masked", (0, 512))])
def test_padded_groups_start_where_deep_gemm_wants_them(layout, starts):
    counts = [130, 0, 7]
    padding = Padding(DeepGemmProduct.grouped(layout, 128, 128, counts), counts)
    places = [padding.place(row) for row in range(137)]
    assert (places[0], places[130]) == starts
    assert padding.pad(torch.arange(137), -1).flatten()[places].tolist() == list(range(137))


@pytest.mark.parametrize(("rows", "padded"), [(2, 4), (8, 8)])
def test_scales_lie_as_humming_wants_them(rows, padded):
    scale = torch.rand(3, rows).t()
    by_row, by_column = (Setting(m_major, pdl=False).laid_out(scale) for m_major in (False, True))
    assert by_row.is_contiguous() and torch.equal(by_row, scale)
    assert by_column.is_contiguous() and by_column.shape == (3, padded)
    assert torch.equal(by_column[:, :rows], scale.t())


def test_skipped_suites_are_left_out():
    assert select(parse(["--smoke", "--skip", "custom"])).keys() == SUITES.keys() - {"custom"}


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, run the benchmarks themselves")
def test_every_suite_runs_and_its_report_can_be_redrawn(gk, tmp_path):
    assert main(["--smoke", "--out", str(tmp_path)]) == 0
    results = Results.load(tmp_path / "results.json")
    assert list(results.suites) == list(SUITES)
    assert all(suite.rows for suite in results.suites.values())

    report.main([str(tmp_path / "results.json"), "--out", str(tmp_path / "again")])
    for name in ("results.md", "speed.png"):
        assert (tmp_path / "again" / name).read_bytes() == (tmp_path / name).read_bytes()
