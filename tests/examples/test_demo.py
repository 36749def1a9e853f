"""The demo runs, and prints an error that is small."""

import re
import subprocess
import sys
from pathlib import Path

import pytest


def test_the_demo():
    pytest.importorskip("kernels")
    script = Path(__file__).parents[2] / "examples" / "demo.py"
    output = subprocess.check_output([sys.executable, script], text=True)
    errors = [float(figure) for figure in re.findall(r"error.*?(\d\.\d+e-\d+)", output)]
    from_bf16, from_float64 = errors
    assert 1e-2 < from_bf16 < 5e-2 and from_float64 <= 2.5e-3
