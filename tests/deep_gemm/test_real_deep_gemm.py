"""The `deep_gemm` submodule beside the real DeepGEMM, where that is installed."""

import inspect

import pytest
import torch

from ..support.checks import TOLERANCES, assert_close, assert_same_bits
from ..support.data import F32
from .calls import CASES

pytestmark = pytest.mark.gpu

# SGLang's build has other names, defaults or fewer parameters for these.
AS_IN_DEEPSEEKS_RELEASE = {
    "fp8_fp4_mqa_logits",
    "fp8_mqa_logits",
    "get_mn_major_tma_aligned_packed_ue8m0_tensor",
    "transform_sf_into_required_layout",
}


@pytest.fixture
def theirs():
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("DeepGEMM takes these layouts on Hopper only")
    return pytest.importorskip("deep_gemm")


@pytest.mark.parametrize("name", CASES)
def test_a_product_agrees(gk, theirs, data, name):
    case = CASES[name](data)
    expected = case.run(theirs, case.real_name)
    assert_close(case.run(gk.deep_gemm), expected.double(), TOLERANCES[expected.dtype])


@pytest.mark.parametrize("kind", ["token", "channel", "block", "custom_dims"])
@pytest.mark.parametrize("use_ue8m0", [False, True])
def test_a_cast_agrees(gk, theirs, data, kind, use_ue8m0):
    x = data.normal((256, 200))
    x[:128, :128] *= 1e-6
    arguments = (x, (1,), use_ue8m0) if kind == "custom_dims" else (x, use_ue8m0)
    name = f"per_{kind}_cast_to_fp8"
    result = getattr(gk.deep_gemm, name)(*arguments)
    assert [part.stride() for part in result] == [
        part.stride() for part in getattr(theirs, name)(*arguments)
    ]
    # On the GPU, torch would turn their division by 448 into a multiplication.
    assert_same_bits(result, getattr(theirs, name)(x.cpu(), *arguments[1:]))


@pytest.mark.parametrize("shape", [(7, 3), (2, 9, 3)], ids=str)
def test_the_layout_helpers_agree(gk, theirs, data, shape):
    scale = data.normal(shape, F32).abs()
    groups = shape[0] if len(shape) == 3 else None
    for use in [
        lambda library: library.get_mn_major_tma_aligned_tensor(scale),
        lambda library: library.transform_sf_into_required_layout(
            scale, shape[-2], 384, (1, 128, 128), groups, True
        ),
        lambda library: library.ceil_to_ue8m0(scale),
    ]:
        result, expected = use(gk.deep_gemm), torch.from_dlpack(use(theirs))
        assert result.stride() == expected.stride()
        assert_same_bits(result, expected)


def test_the_numbers_agree(gk, theirs):
    def numbers(library):
        return (
            library.get_num_sms(),
            library.get_tc_util(),
            library.get_mk_alignment_for_contiguous_layout(),
            library.get_theoretical_mk_alignment_for_contiguous_layout(20),
            [library.get_tma_aligned_size(33, size) for size in (1, 2, 4)],
        )

    assert numbers(gk.deep_gemm) == numbers(theirs)


def test_every_function_is_there_with_the_same_parameters(gk, theirs):
    def parameters(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    functions = {
        name: value
        for name, value in vars(theirs).items()
        if inspect.isfunction(value) and not name.startswith("_") and "cuda" not in name
    }
    absent = {name for name in functions if not hasattr(gk.deep_gemm, name)}
    assert {name for name in absent if "mega_moe" not in name} <= {"init_dist", "uneven_all_gather"}
    offered = [name for name in functions if name in gk.deep_gemm.__all__]
    assert len(offered) > 40
    for name in set(offered) - AS_IN_DEEPSEEKS_RELEASE:
        assert parameters(getattr(gk.deep_gemm, name)) == parameters(functions[name]), name
