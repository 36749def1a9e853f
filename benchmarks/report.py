"""Draws the tables and the plot from saved results; needs no GPU."""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Iterable
from pathlib import Path

from .results import Results, Row, SuiteResult

PLOTTED = ("dense", "models", "grouped", "moe")


def markdown_table(lines: list[list[str]]) -> list[str]:
    lines = [lines[0], ["---"] * len(lines[0]), *lines[1:]]
    return [f"| {' | '.join(line)} |" for line in lines]


def _unique(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))


def _speeds_by_bucket(suite: SuiteResult) -> dict[str, list[tuple[float, Row]]]:
    buckets: dict[str, list[tuple[float, Row]]] = {row.bucket: [] for row in suite.rows}
    for row in suite.rows:
        if (speed := row.speed()) is not None:
            buckets[row.bucket].append((speed, row))
    return buckets


def _figure(speed: float | None, rows: Iterable[Row]) -> str:
    if speed is None:
        return "none"
    return f"{speed:.2f}" + (" (a peer failed)" if any(row.lacks_a_peer() for row in rows) else "")


def summary(suite: SuiteResult) -> list[str]:
    lines = [["Cases", "Measured", "Speed, geometric mean", "Worst", "Worst case"]]
    for bucket, speeds in _speeds_by_bucket(suite).items():
        rows = [row for row in suite.rows if row.bucket == bucket]
        cells = ["none", "", ""]
        if speeds:
            mean = statistics.geometric_mean(speed for speed, _ in speeds)
            worst, where = min(speeds, key=lambda pair: pair[0])
            cells = [_figure(mean, rows), f"{worst:.2f}", where.case]
        lines.append([bucket, f"{len(speeds)} of {len(rows)}", *cells])
    every = [speed for row in suite.rows if (speed := row.speed()) is not None]
    if every and len(lines) > 2:
        overall = _figure(statistics.geometric_mean(every), suite.rows)
        lines.append(
            ["all", f"{len(every)} of {len(suite.rows)}", overall, f"{min(every):.2f}", ""]
        )
    return markdown_table(lines)


def details(suite: SuiteResult) -> list[str]:
    names = _unique(name for row in suite.rows for name in row.times())
    facts = _unique(name for row in suite.rows for name in row.facts)
    lines = [["Case", *names, "Speed", *facts]]
    for row in suite.rows:
        times = {n: "failed" if t is None else f"{t:.1f}" for n, t in row.times().items()}
        values = {n: v if isinstance(v, str) else f"{v:.2f}" for n, v in row.facts.items()}
        cells = [times.get(name, "") for name in names]
        speed = _figure(row.speed(), [row])
        lines.append([row.case, *cells, speed, *(values.get(name, "") for name in facts)])
    return markdown_table(lines)


def failures(suite: SuiteResult) -> list[str]:
    """One line for each contender that failed, with its first reason."""
    failed: dict[str, list[str]] = {}
    for row in suite.rows:
        for name, outcome in row.outcomes.items():
            if outcome.failure:
                failed.setdefault(name, []).append(f"{row.case}: {outcome.failure}")
    if suite.failures:
        failed["The set-up"] = suite.failures
    return [
        f"- {name} failed {len(cases)} times, first at {cases[0]}" for name, cases in failed.items()
    ]


def markdown(results: Results) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    lines = [f"# Benchmarks on {results.device}", "", f"{versions}.", ""]
    lines += ["Times are microseconds per call. A speed above 1 is ahead of the fastest peer.", ""]
    lines += [f"{note}\n" for note in results.notes]
    for name, suite in results.suites.items():
        lines += [f"## {name}", "", suite.description, ""]
        if suite.runs > 1:
            lines += [f"Each time is the median of {suite.runs} runs.", ""]
        if suite.beside_warm_up:
            lines += ["Other processes were compiling DeepGEMM's kernels meanwhile.", ""]
        for part in (summary(suite), details(suite), failures(suite)):
            lines += [*part, ""] if part else []
    return "\n".join(lines)


def plot(results: Results, path: Path, metadata: dict[str, str] | None = None) -> None:
    from matplotlib.figure import Figure

    names = [name for name in PLOTTED if name in results.suites] or list(results.suites)[:4]
    columns = min(2, len(names))
    panel_rows = -(-len(names) // columns)
    figure = Figure(figsize=(6 * columns, 4 * panel_rows), layout="constrained")
    figure.suptitle(f"Speed over the fastest peer, {results.device}")
    for index, name in enumerate(names):
        axes = figure.add_subplot(panel_rows, columns, index + 1, title=name, xscale="log")
        axes.axhline(1.0, color="black", linewidth=1)
        axes.set(xlabel="tokens" if name in ("moe", "route") else "rows", ylabel="speed")
        axes.grid(alpha=0.3)
        buckets = {
            key: pairs for key, pairs in _speeds_by_bucket(results.suites[name]).items() if pairs
        }
        for bucket, pairs in buckets.items():
            speeds, rows = [speed for speed, _ in pairs], [row for _, row in pairs]
            label = f"{bucket}: {_figure(statistics.geometric_mean(speeds), rows)}"
            axes.scatter([row.size for row in rows], speeds, alpha=0.75, label=label)
        if buckets:
            axes.legend(title="geometric mean", fontsize="small")
    figure.savefig(path, dpi=110, metadata=metadata)


def write(results: Results, folder: Path) -> None:
    (folder / "results.md").write_text(markdown(results))
    if results.suites:
        plot(results, folder / "speed.png")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument(
        "saved", nargs="+", type=Path, help="results.json; a later file's suites win"
    )
    parser.add_argument("--out", type=Path, required=True, help="folder for the merged results")
    options = parser.parse_args(arguments)
    results, *later = (Results.load(path) for path in options.saved)
    for other in later:
        try:
            results.update(other)
        except ValueError as error:
            parser.error(str(error))
    options.out.mkdir(parents=True, exist_ok=True)
    results.save(options.out / "results.json")
    write(results, options.out)


if __name__ == "__main__":
    main()
