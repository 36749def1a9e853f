"""The docs show the recorded results, and hide no failure in them."""

import shutil

import pytest
from PIL import Image

from benchmarks.results import OTHER_BUILD, OURS, SMOKE_NOTE, Results, Row, SuiteResult
from benchmarks.tables.__main__ import (
    BLOCK,
    PAGES,
    PLOT,
    RECORD,
    ROOT,
    fingerprint,
    main,
    rewritten,
)
from benchmarks.tables.catalog import TABLES
from benchmarks.tables.form import Part, Table, pair, speed
from benchmarks.timing import Outcome

ADVICE = "run `python -m benchmarks.tables`"


def row(case, ours, *theirs, peer="peer"):
    times = {OURS: ours} | {f"{peer}/{setting}": time for setting, time in enumerate(theirs)}
    outcomes = {name: Outcome(time, failure=None if time else "no") for name, time in times.items()}
    return Row(case, "few", 1, outcomes, [peer])


def results(suite, *rows, device="GPU", notes=()):
    return Results(device, {"torch": "1"}, list(notes), {suite: SuiteResult("", list(rows))})


@pytest.fixture
def root(tmp_path):
    (tmp_path / "docs").mkdir()
    for page in PAGES:
        shutil.copy(ROOT / page, tmp_path / page)
    return tmp_path


def record(root, run):
    run.save(root / "new.json")
    main([str(root / "new.json")], root)


def test_the_docs_are_what_the_script_writes():
    recorded = Results.load(ROOT / RECORD)
    for page in PAGES:
        text = (ROOT / page).read_text("utf-8")
        assert text == rewritten(text, recorded), ADVICE
    with Image.open(ROOT / PLOT) as plot:
        assert plot.info.get("Source") == fingerprint(ROOT / RECORD), ADVICE


def test_every_table_has_one_place():
    names = [m[2] for page in PAGES for m in BLOCK.finditer((ROOT / page).read_text("utf-8"))]
    assert sorted(names) == sorted([*TABLES, "machine"])


def test_rows_fall_into_cells_and_failures_show():
    table = Table(
        "N",
        Part("suite", "{n}", {"M = {m}": pair}, r"(?P<m>\d)x(?P<n>\d)"),
        Part("suite", "{n}", {"Speed": speed}, r"\dx(?P<n>\d)"),
        Part("absent", "never", {"Shown": speed}),
    )
    rows = [
        *(row("1x7", 1.0, 9.0, 8.0), row("2x7", 4.0, 2.0)),
        *(row("1x8", 1.0, None, 3.0), row("2x8", None, 5.0)),
        row("1x9", 1500.0, None),
    ]
    assert table.render(results("suite", *rows)).splitlines()[:5] == [
        "| N | M = 1 | M = 2 | Speed |",
        "| --- | --- | --- | --- |",
        "| 7 | 1.0 / 8.0 | 4.0 / 2.0 | 2.00 (0.50) |",
        "| 8 | 1.0 / 3.0† | failed / 5.0 | 3.00 in 1 of 2 cases† |",
        "| 9 | 1,500 / failed |  | failed |",
    ]


def test_a_new_run_replaces_its_own_suites_and_leaves_the_prose(root, capsys):
    record(root, results("dense", row("1x2x3", 1.0, 2.0)))
    record(root, results("models", row("1x2x3", 1.0, 3.0)))
    record(root, results("dense", row("1x2x3", 1.0, 4.0)))
    readme = (root / "README.md").read_text("utf-8")
    assert "| few | 4.00 | 3.00 |" in readme
    assert BLOCK.sub("", readme) == BLOCK.sub("", (ROOT / "README.md").read_text("utf-8"))
    assert "moe: a table lacks these results" in capsys.readouterr().out


def test_a_table_from_another_gpu_says_so(root):
    record(root, results("moe"))
    record(root, results("dense", row("1x2x3", 1.0, 2.0), device="other GPU"))
    assert "| few | 2.00 |\n\nOn one other GPU.\n" in (root / "README.md").read_text("utf-8")
    record(root, results("dense", row("1x2x3", 1.0, 2.0)))
    assert "other GPU." not in (root / "README.md").read_text("utf-8")


@pytest.mark.parametrize(
    "run",
    [
        results("dense", notes=[SMOKE_NOTE]),
        results("dense", row("1x2x3", 1.0, 1.0, peer=OTHER_BUILD)),
        results("models", device="another GPU"),  # the README has it beside "dense"
    ],
)
def test_results_that_do_not_belong_are_not_recorded(root, run):
    (root / RECORD).parent.mkdir(parents=True)
    results("dense").save(root / RECORD)
    with pytest.raises(SystemExit):
        record(root, run)
    assert list(Results.load(root / RECORD).suites) == ["dense"]
