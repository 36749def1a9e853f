"""Compiles sources into a cache of objects.

An object is reused while its command, its compiler and the contents of its source and headers stay
the same. Contents count and times do not, so a checkout or a rebase costs no compile.
"""

import json
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from .files import fingerprint
from .toolchain import run


@dataclass(frozen=True)
class Unit:
    source: str
    command: list[str]  # without input and output
    versions: str  # of whatever the command uses from outside the project


class ObjectCache:
    def __init__(self, root: Path, folder: Path) -> None:
        self._root = root
        self._folder = folder

    def path(self, unit: Unit, suffix: str = ".o") -> Path:
        return self._folder / f"{unit.source}.{fingerprint(unit.command, unit.versions)}{suffix}"

    def log(self, unit: Unit) -> str:
        """What the compiler printed, ptxas's figures included."""
        return self.path(unit, ".log").read_text()

    def inputs(self, unit: Unit) -> dict[str, str | None]:
        """The project's files that the object was compiled from, with their fingerprints."""
        recorded: dict[str, str | None] = json.loads(self.path(unit, ".json").read_text())
        return recorded

    def update(self, units: list[Unit], jobs: int) -> None:
        stale = [unit for unit in units if not self._is_current(unit)]
        # The long ones start first, so that no core ends up working alone.
        stale.sort(key=lambda unit: not unit.source.endswith(".cu"))
        pool = ThreadPoolExecutor(jobs)
        try:
            list(pool.map(self._compile, stale))
        finally:
            pool.shutdown(cancel_futures=True)

    def _contents(self, name: str) -> str | None:
        path = self._root / name
        return fingerprint(path.read_bytes()) if path.is_file() else None

    def _is_current(self, unit: Unit) -> bool:
        if not all(self.path(unit, suffix).exists() for suffix in (".o", ".log", ".json")):
            return False
        return all(known == self._contents(name) for name, known in self.inputs(unit).items())

    def _compile(self, unit: Unit) -> None:
        record, rules = self.path(unit, ".json"), self.path(unit, ".d")
        record.parent.mkdir(parents=True, exist_ok=True)
        record.unlink(missing_ok=True)
        rules.write_text("")
        started, clock = rules.stat().st_mtime_ns, time.monotonic()
        files = ["-MMD", "-MT", "object", "-MF", str(rules), "-c", unit.source]
        log = run([*unit.command, *files, "-o", self.path(unit)], self._root)
        self.path(unit, ".log").write_text(log)

        names = re.findall(r"(?:\\ |[^\s\\])+", rules.read_text().partition(":")[2])
        inputs = sorted({os.path.normpath(name) for name in names if not os.path.isabs(name)})
        # A file that was edited meanwhile may have been compiled in either state.
        contents = {name: self._contents(name) for name in inputs}
        if any((self._root / name).stat().st_mtime_ns > started for name in inputs):
            contents = dict.fromkeys(inputs)
        rules.write_text(json.dumps(contents))
        rules.replace(record)

        warnings = re.sub(r"^(ptxas info|\s+\d+ bytes stack frame).*\n", "", log, flags=re.M)
        print(f"{time.monotonic() - clock:6.1f} s  {unit.source}\n{warnings}", end="", flush=True)
