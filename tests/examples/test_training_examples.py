"""The examples of training and of DeepGEMM's calls run, and print what they promise."""

import re
import runpy
from pathlib import Path

import pytest


def figures(name, capsys):
    pytest.importorskip("kernels")
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / name), run_name="__main__")
    return [float(figure) for figure in re.findall(r"\d\.\d+(?:e-\d+)?", capsys.readouterr().out)]


def test_fp8_training_ends_within_two_percent_of_bf16(capsys):
    bf16_before, bf16_after, fp8_before, fp8_after = figures("training.py", capsys)
    assert bf16_after < 0.5 * bf16_before and fp8_after < 0.5 * fp8_before
    assert fp8_after != bf16_after and abs(fp8_after / bf16_after - 1) <= 0.02


def test_deep_gemms_calls_are_off_by_the_rounding_to_fp8(capsys):
    dense, grouped = figures("deep_gemm_calls.py", capsys)
    assert 0.03 < dense < 0.045 and 0.03 < grouped < 0.045
