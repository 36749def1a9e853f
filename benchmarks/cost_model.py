"""The planner's own cost model, compiled with variables in place of its constants."""

from __future__ import annotations

import ctypes
import os
import re
import subprocess
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from .sweep import Request, choice_of

CORE = Path(__file__).resolve().parents[1] / "gemm-kernels"
TABLE = CORE / "ops/gemm/plan/cost_constants.h"
_CONSTANT = re.compile(r"^inline constexpr double (\w+) = ([^;]+);", re.M)


def read_constants(table: Path) -> dict[str, float]:
    return {name: float(value) for name, value in _CONSTANT.findall(table.read_text())}


def write_constants(table: Path, values: Mapping[str, float]) -> None:
    def line(match: re.Match[str]) -> str:
        return f"inline constexpr double {match[1]} = {values[match[1]]:.3g};"

    table.write_text(_CONSTANT.sub(line, table.read_text()))


def _compile() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        # Found before the real table. C linkage lets Python find each variable by its name.
        variables = Path(folder, TABLE.relative_to(CORE))
        variables.parent.mkdir(parents=True)
        variables.write_text(_CONSTANT.sub(r'extern "C" { inline double \1; }', TABLE.read_text()))
        sources = [Path(__file__).with_name("cost_probe.cpp"), *TABLE.parent.glob("*.cpp")]
        flags = ["-std=c++20", "-O1", "-shared", "-fPIC", "-fno-semantic-interposition"]
        library = f"{folder}/probe.so"
        command = [os.environ.get("CXX", "c++"), *flags, f"-I{folder}", f"-I{CORE}"]
        subprocess.run([*command, *sources, "-o", library], check=True)
        return ctypes.CDLL(library)


class CostModel:
    def __init__(self) -> None:
        self._library = _compile()
        self._library.add.restype = ctypes.c_char_p
        self._count = 0
        self.sms: int = self._library.sms()

    def select(self, requests: Iterable[Request]) -> list[list[str]]:
        """The candidates of each request. `estimate` covers them all, in this order."""
        self._library.clear()
        texts = [self._library.add(*request).decode() for request in requests]
        choices = [choice_of(text).splitlines() for text in texts]
        self._count = sum(map(len, choices))
        return choices

    def estimate(self, constants: Mapping[str, float]) -> np.ndarray:
        for name, value in constants.items():
            ctypes.c_double.in_dll(self._library, name).value = value
        times = np.empty(self._count)
        self._library.estimate(ctypes.c_void_p(times.ctypes.data))
        return times
