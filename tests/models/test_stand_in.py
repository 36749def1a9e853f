"""The package in the place of `kernels-community/finegrained-fp8`."""

import sys

import pytest
import torch

from tools.load import BUILD
from tools.manifest import ROOT

from ..packaging.support import BACKEND, need_loader, run
from ..support import reference
from ..support.checks import assert_close, assert_same_bits, expect
from ..support.data import BF16, F16, F32
from . import support

BLOCKS = [(128, 128), (1, 32), None]


@pytest.mark.parametrize("output_dtype", [None, F16, F32])
@pytest.mark.parametrize("block", BLOCKS)
def test_matmul_2d(gk, data, block, output_dtype):
    x, weight = data.normal((2, 9, 320)), data.weight((200, 320), block or (None, None))
    result = gk.matmul_2d(x, *weight, block, output_dtype)
    assert result.dtype == (output_dtype or BF16)
    assert_close(
        result, expect(reference.gemm, expect(reference.as_input_of, x, weight, BF16), weight)
    )


def test_matmul_2d_with_a_static_scale(gk, data):
    x, weight, scale = data.normal((9, 256)), data.weight((200, 256)), data.put(torch.tensor(0.003))
    result = gk.matmul_2d(x, *weight, [128, 128], BF16, activation_scale=scale)
    assert_same_bits(result, gk.linear(x, weight, input_scale=scale))


def stack(data, layout):
    """The arguments that stand for a stack of 4 matrices [192, 320], and the reference's form."""
    if layout in ("one scale", "one scale, flat"):
        values, scale = data.weight((4, 192, 320), (None, None))
        return (values, scale.flatten() if "flat" in layout else scale), None, (values, scale)
    if layout.startswith("halves"):
        block = (64, 64) if "blocks" in layout else None
        values, scale = data.weight((4, 2, 96, 320), block or (None, None))
        return (values.flatten(1, 2), scale.flatten(1, 2)), block, (values.flatten(1, 2), scale)
    weight = data.weight((4, 192, 320), BLOCKS[layout == "1x32"])
    return weight, BLOCKS[layout == "1x32"], weight


LAYOUTS = ["128x128", "1x32", "one scale", "one scale, flat", "halves", "halves in blocks"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_matmul_grouped(gk, data, layout):
    weight, block, real = stack(data, layout)
    x, ends = data.normal((40, 320)), [16, 16, 30, 37]
    counts = data.indices([16, 0, 14, 7])
    result = gk.matmul_grouped(
        x, *weight, offsets=data.indices(ends), tokens_per_expert=counts, block_size=block
    )
    rounded = expect(reference.as_input_of, x, real, BF16)
    assert_close(result, expect(reference.grouped_gemm, rounded, real, ends))


@pytest.mark.parametrize("layout", ["128x128", "halves"])
@pytest.mark.parametrize("id_type", [torch.int32, torch.int64])
def test_matmul_batched(gk, data, layout, id_type):
    weight, block, real = stack(data, layout)
    x, ids = data.normal((9, 320)), [3, 0, 4, 3, -1, 1, 0, 99, 3]
    result = gk.matmul_batched(x, *weight, block_size=block, expert_ids=data.indices(ids, id_type))
    rounded = expect(reference.as_input_of, x, real, BF16)
    expected = torch.zeros(9, 192, dtype=torch.float64)
    for row, expert in enumerate(ids):
        if 0 <= expert < 4:
            expected[row] = expect(reference.gemm, rounded[row], reference.member(real, expert))
    assert_close(result, expected)
    assert not result[[2, 4, 7]].any()


def test_bad_arguments_are_named(gk, data):
    x, (values, scale), ids = (
        data.normal((2, 256)),
        data.weight((2, 256, 256)),
        data.indices([0, 1]),
    )
    with pytest.raises(ValueError, match=r"block_size is \(200, 200\)"):
        gk.matmul_2d(x, values[0], scale[0], [200, 200])
    with pytest.raises(TypeError, match="output_dtype"):
        gk.matmul_2d(x, values[0], scale[0], [128, 128], torch.int32)
    with pytest.raises(TypeError, match=r"\bB\b.*int8"):
        gk.matmul_batched(x, values.view(torch.int8), scale, ids, [128, 128])
    with pytest.raises(ValueError, match="expert_ids"):
        gk.matmul_batched(x, values, scale, ids[:1], [128, 128])


def test_transformers_loads_it_by_two_environment_variables(tmp_path):
    need_loader()
    if not support.transformers().utils.is_kernels_available():
        pytest.skip("this transformers does not work with this version of kernels")
    script = f"""
import pathlib, torch
from tests.models import support

torch.manual_seed(0)
plain, model = support.loaded_fp8_model("deepseek_v3", pathlib.Path({str(tmp_path)!r}), {BACKEND!r})
for implementation in "eager", "batched_mm", "grouped_mm":
    model.set_experts_implementation(implementation)
    support.assert_as_close_as_simulated(model, plain, support.tokens({BACKEND!r}, 8, 32))
print(support.fp8_integration().load_finegrained_fp8_kernel().matmul.__module__)
"""
    variables = {
        "LOCAL_KERNELS": f"kernels-community/finegrained-fp8={BUILD}",
        "TRANSFORMERS_DISABLE_DEEPGEMM_LINEAR": "1",
    }
    assert "_gemm_kernels_" in run(sys.executable, "-c", script, cwd=ROOT, env=variables)
