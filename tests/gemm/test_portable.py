"""The switch to the portable kernels, and FP8 on GPUs that have to decode and round it by hand.

With GEMM_KERNELS_PORTABLE=1, every other test runs on those kernels too.
"""

import os
import subprocess
import sys

import pytest
import torch

from tools.manifest import ROOT

from ..support import reference
from ..support.checks import (
    assert_close,
    assert_exact,
    assert_same_bits,
    check_gemm,
    check_moe,
    our_kernels_of,
)
from ..support.data import BF16, F32, bits
from ..support.reference import E4M3, E5M2

both_types = pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
PLAN = """
import torch
from tools.load import load_package
gk = load_package()
a = gk.quantize(torch.ones(5, 256, device="cuda"))
print(gk.plan(a, a))
"""


def every_value(dtype):
    return torch.arange(256, dtype=torch.uint8).view(dtype)


@both_types
def test_every_code_is_decoded(gk, data, dtype):
    codes = every_value(dtype)[:, None].repeat(1, 16)
    result, expected = gk.dequantize((data.put(codes), data.put(torch.ones(1))), F32), codes.float()
    assert torch.equal(result.isnan().cpu(), expected.isnan())
    assert_same_bits(result.nan_to_num(1.0), expected.nan_to_num(1.0))


@pytest.mark.parametrize("m", [16, 256])
@both_types
def test_every_code_is_multiplied(gk, data, dtype, m):
    # Each code takes each of the four places in a word.
    rows = torch.zeros(4, 256, 16, dtype=torch.uint8)
    for place in range(4):
        rows[place, :, 5 * place] = bits(every_value(dtype))
    one = data.put(torch.ones(1))
    codes = data.put(rows.flatten(0, 1).view(dtype)), one
    ones = data.put(torch.ones(m, 16).to(dtype)), one
    expected = every_value(dtype).double().repeat(4).expand(m, -1)
    for result in (gk.gemm(ones, codes, out_dtype=F32), gk.gemm(codes, ones, out_dtype=F32).t()):
        assert torch.equal(result.isnan().cpu(), expected.isnan())
        assert_exact(result.nan_to_num(0, 1, -1), expected.nan_to_num(0, 1, -1))


@both_types
def test_rounding_at_and_beside_every_tie(gk, data, dtype):
    steps = every_value(dtype)[:128].float()
    steps = steps[steps.isfinite()]
    ties = (steps[:-1] + steps[1:]) / 2
    near = [ties.nextafter(torch.tensor(towards)) for towards in (0.0, torch.inf)]
    sizes = torch.cat([steps, ties, *near, torch.tensor([1e-40, 1e5, 3e38, torch.inf])])
    values = torch.cat([sizes, -sizes[1:], torch.tensor([torch.nan])])
    zeros = data.put(torch.zeros(len(values), 16).to(dtype))
    result = gk.gemm(zeros[:1], zeros, bias=data.put(values), out_dtype=dtype)[0].cpu()
    assert result[-1].float().isnan()
    assert_same_bits(result[:-1], values[:-1].clamp(-steps[-1], steps[-1]).to(dtype))


@pytest.mark.gpu
@pytest.mark.memcheck
@pytest.mark.parametrize("m", [3, 21, 70, 1100])
@pytest.mark.parametrize("dtype", [E4M3, E5M2, BF16], ids=str)
def test_any_gpu_can_run_the_portable_kernels(gk, data, dtype, m):
    a, b = data.operand((m, 336), dtype=dtype), data.weight((1157, 336), dtype=dtype)
    with gk._tuning.forced("portable"):
        assert gk.plan(a, b).startswith("portable")
        check_gemm(gk, data, a, b, bias=data.normal([1157]))
        check_moe(gk, *data.layer(min(m, 100), 144, 80, experts=3, top_k=2, dtype=dtype))


@pytest.mark.gpu
@pytest.mark.memcheck
@pytest.mark.parametrize("m", [3, 61])
@pytest.mark.parametrize("dtype", [E4M3, E5M2, BF16], ids=str)
def test_every_portable_plan_applies_a_gate_itself(gk, data, dtype, m):
    x, weight = data.normal((m, 656)), data.weight((332, 656), dtype=dtype)
    bias = data.normal([332])
    sums = reference.gemm(reference.as_input_of(x, weight, BF16), weight, bias=bias)
    with gk._tuning.forced("portable"):
        plans = gk._tuning.candidates(x if dtype == BF16 else gk.quantize(x, dtype), weight)
    assert any("splits=2" in plan for plan in plans)
    for plan in plans:
        with gk._tuning.forced(f"{plan};portable"):
            result = gk.linear(x, weight, bias, gated=True)
        assert_close(result, reference.swiglu(*sums.chunk(2, -1)))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [E4M3, E5M2, BF16], ids=str)
def test_a_portable_gate_takes_no_kernel_of_its_own(gk, data, dtype):
    x, weight = data.normal((3, 656)), data.weight((332, 656), dtype=dtype)
    with gk._tuning.forced("portable"):
        launches = our_kernels_of(lambda: gk.linear(x, weight, gated=True))
    assert len(launches) == 1 + (dtype != BF16)  # FP8 casts `x` first


@pytest.mark.gpu
@pytest.mark.memcheck
@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
@pytest.mark.parametrize("dtype", [E4M3, BF16], ids=str)
def test_a_split_of_k_keeps_the_whole_epilogue(gk, data, dtype, layout):
    a, b = data.operand((70, 2064), dtype=dtype), data.weight((203, 2064), (1, None), dtype)
    terms = {"bias": data.normal([203]), "c": data.normal((70, 203)), "alpha": 0.5, "beta": 2.0}
    with gk._tuning.forced("portable"):
        plans = gk._tuning.candidates(a, b)
        assert "splits=1" not in gk.plan(a, b)
    for plan in plans:
        with gk._tuning.forced(plan):
            check_gemm(gk, data, a, b, layout=layout, activation="gelu", **terms)


def without_last_padding(values):
    """Aligned rows, in memory that ends with the last one's last element."""
    rows, cols = values.shape
    memory = values.new_empty(32 * (rows - 1) + cols)
    return memory.as_strided(values.shape, (32, 1)).copy_(values)


@pytest.mark.gpu
@pytest.mark.memcheck
@pytest.mark.parametrize("m", [1, 70])
@pytest.mark.parametrize("dtype, by_k", [(E4M3, False), (BF16, False), (BF16, True)], ids=str)
def test_an_operand_may_end_within_16_bytes(gk, data, dtype, by_k, m):
    a, b = (without_last_padding(data.integers((rows, 19), dtype)) for rows in (m, 19))
    b = b.t() if by_k else b
    with gk._tuning.forced("portable"):
        assert ("transposed" in gk.plan(a, b, batch_invariant=True)) == by_k
        result = gk.gemm(a, b, out_dtype=F32, batch_invariant=True)
    assert_exact(result, a.cpu().double() @ b.cpu().double().t())


@pytest.mark.gpu
@pytest.mark.parametrize("value", ["0", "1", "yes"])
def test_the_switch(value):
    environment = os.environ | {"GEMM_KERNELS_PORTABLE": value}
    done = subprocess.run(
        [sys.executable, "-c", PLAN], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    if value == "yes":
        assert "ValueError: GEMM_KERNELS_PORTABLE is 'yes', but must be 0 or 1" in done.stderr
    else:
        is_hopper = torch.cuda.get_device_capability() == (9, 0)
        assert done.returncode == 0, done.stderr
        assert done.stdout.startswith("portable") == (value == "1" or not is_hopper)
