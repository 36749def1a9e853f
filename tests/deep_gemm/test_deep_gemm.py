"""The `deep_gemm` submodule, against float64."""

import dataclasses
import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..support import reference
from ..support.checks import (
    assert_close,
    assert_exact,
    assert_same_bits,
    assert_untouched,
    tensors_in,
)
from ..support.data import BF16, F32
from ..support.reference import E4M3
from .calls import CASES, FURTHER_CASES, KS, K, M, N, real

ALL_CASES = CASES | FURTHER_CASES
every_case = pytest.mark.parametrize("name", ALL_CASES)


@every_case
def test_each_product(ours, data, name):
    case = ALL_CASES[name](data)
    assert_close(case.run(ours), case.expected)


@pytest.mark.parametrize(
    "name", ["fp8_gemm_nn", "fp8_gemm_tn", "fp8_gemm_tt", "m_grouped_fp8_gemm_nn_contiguous"]
)
def test_fp8_operands_that_are_really_transposed(ours, data, name):
    case = CASES[name](data)
    case.before = data.put(case.before)
    assert_close(case.run(ours), case.expected)


class LargeResults(TorchDispatchMode):
    """Notes each op of torch's own that makes or writes more than a list of groups."""

    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not op.is_view and any(tensor.numel() > 3 for tensor in tensors_in(result)):
            self.ops.append(op)
        return result


@pytest.mark.parametrize("name", [name for name in CASES if name != "einsum bmk"])
def test_the_adapter_copies_nothing(ours, data, name):
    case = CASES[name](data)
    for tensor in tensors_in(case.before):
        tensor.requires_grad_()
    options = case.options | ({"c": case.d} if case.adds_to_d else {})
    with LargeResults() as large:
        assert getattr(ours, case.name)(*case.before, case.d, *case.after, **options) is None
    assert large.ops == [] and not case.d.requires_grad


@pytest.mark.parametrize("name", ["fp8_gemm_nt + c", "k_grouped_fp8_gemm_nt_contiguous"])
def test_c_may_be_another_tensor(ours, data, name):
    case = CASES[name](data)
    apart = dataclasses.replace(case, d=data.nans(case.d.shape, F32), adds_to_d=False)
    apart.options = case.options | {"c": case.d.clone()}
    assert_same_bits(apart.run(ours), case.run(ours))
    assert_same_bits(apart.options["c"], case.d)


def check_runs(ours, data, groups, run_rows, rows, dtype):
    a, b = data.exact((rows, 256), dtype=dtype), data.exact((3, 136, 256), (128, 128), dtype)
    of_row = torch.tensor(groups, dtype=torch.int32).repeat_interleave(run_rows)[:rows]
    used, d = (of_row >= 0) & (of_row < 3), data.nans((rows, 136), BF16)
    kind = "fp8" if dtype == E4M3 else "bf16"
    getattr(ours, f"m_grouped_{kind}_gemm_nt_contiguous")(a, b, d, m_indices=data.put(of_row))
    expected = (real(a) @ real(b).mT)[of_row[used].long(), used.nonzero()[:, 0]]
    assert_exact(d.cpu()[used], expected)
    assert_untouched(d.cpu()[~used])


@pytest.mark.memcheck
@pytest.mark.parametrize(
    "groups", [[2, 2, 0, 1, 1], [0, 1, 0, 1, 0], [-1, 1, 3, 1, -1], [-1] * 5, [1] * 5], ids=str
)
@pytest.mark.parametrize("dtype", [E4M3, BF16], ids=str)
def test_contiguous_groups_lie_in_any_order(ours, data, groups, dtype):
    check_runs(ours, data, groups, 128, 600, dtype)


@pytest.mark.parametrize("alignment", [1, 8, 64, 256])
def test_another_alignment(ours, data, alignment):
    ours.set_mk_alignment_for_contiguous_layout(alignment)
    try:
        assert ours.get_m_alignment_for_contiguous_layout() == alignment
        groups = random.Random(0).choices([-1, 0, 1, 2], k=ours.ceil_div(1000, alignment))
        check_runs(ours, data, groups, alignment, 1000, E4M3)
    finally:
        ours.set_mk_alignment_for_contiguous_layout(128)


@pytest.mark.gpu
def test_alternating_groups_under_every_plan(gk, ours, data):
    a, b = data.exact((1500, 256)), data.exact((3, 136, 256), (128, 128))
    plans = gk._tuning.candidates(a, b, offsets=data.indices([500, 1000, 1500]))
    assert plans
    for plan in plans[:: max(1, len(plans) // 24)]:
        with gk._tuning.forced(plan):
            check_runs(ours, data, [0, 1, 2] * 4, 128, 1500, E4M3)


def test_the_names_of_the_first_release(ours, data):
    for old, name in {
        "gemm_fp8_fp8_bf16_nt": "fp8_gemm_nt",
        "m_grouped_gemm_fp8_fp8_bf16_nt_contiguous": "m_grouped_fp8_gemm_nt_contiguous",
        "m_grouped_gemm_fp8_fp8_bf16_nt_masked": "m_grouped_fp8_gemm_nt_masked",
    }.items():
        case = CASES[name](data)
        assert_close(case.run(ours, old), case.expected)

    case = CASES["fp8_gemm_nt + c"](data)
    (a, a_scale), b = case.before
    ours.wgrad_gemm_fp8_fp8_fp32_nt((a, a_scale.t()), b, case.d)
    assert_close(case.d, case.expected)

    case = CASES["k_grouped_fp8_gemm_nt_contiguous"](data)
    a, b = ((values, scale.t()) for values, scale in case.before)
    ours.k_grouped_wgrad_gemm_fp8_fp8_fp32_nt(a, b, case.d, KS)
    assert_close(case.d, case.expected)


@pytest.mark.parametrize("use_ue8m0", [False, True])
@pytest.mark.parametrize(
    "kind, block",
    [("token", (1, 128)), ("token", (1, 32)), ("channel", (128, 1)), ("block", (128, 128))],
    ids=str,
)
def test_the_casts(ours, data, kind, block, use_ue8m0):
    cast, x = getattr(ours.utils, f"per_{kind}_cast_to_fp8"), data.normal((256, 200))
    result = cast(x, use_ue8m0, max(block))
    assert_same_bits(result, reference.quantize(x.cpu(), E4M3, block, use_ue8m0))
    assert type(result) is tuple and all(part.is_contiguous() for part in result)
    least = 2.0**-22 if use_ue8m0 else (torch.tensor(1e-4) / torch.tensor(448.0)).item()
    assert cast(x * 1e-6, use_ue8m0, max(block))[1].unique().tolist() == [least]


@pytest.mark.parametrize("dims", [(), (0,), (1,), (0, 2)], ids=str)
def test_the_cast_along_chosen_axes(ours, data, dims):
    x = data.normal((5, 6, 40))
    values, scale = ours.per_custom_dims_cast_to_fp8(x, dims, False)
    amax = x.cpu().float().abs().amax([i for i in range(3) if i not in dims], keepdim=True)
    assert_same_bits(scale, amax.squeeze() / 448)
    assert_same_bits(values, reference.saturate(x.cpu() * (1 / (amax / 448)).expand(x.shape), E4M3))


@pytest.mark.parametrize("shape, strides", [((7, 3), (1, 8)), ((2, 9, 3), (36, 1, 12))])
def test_the_layout_of_scales(ours, data, shape, strides):
    scale = data.normal(shape, F32)
    result = ours.get_mn_major_tma_aligned_tensor(scale)
    assert result.stride() == strides and torch.equal(result, scale)
    assert ours.get_mn_major_tma_aligned_tensor(result) is result
    groups, rows = shape[0] if len(shape) == 3 else None, shape[-2]
    for recipe, is_sfa in (((1, 128), None), ((1, 128, 128), True)):
        laid_out = ours.transform_sf_into_required_layout(scale, rows, 300, recipe, groups, is_sfa)
        assert laid_out.stride() == strides
    assert scale is ours.transform_sf_into_required_layout(
        scale, 128 * rows, 300, (1, 128, 128), groups, False
    )


def test_scales_that_are_powers_of_two(ours, data):
    powers = ours.ceil_to_ue8m0(data.put(torch.tensor([[0.0, -3.0, 1.0, 0.3, 5.0]])))
    assert powers.tolist() == [[2.0**-126, 4.0, 1.0, 0.5, 8.0]]
    packed = ours.get_mn_major_tma_aligned_packed_ue8m0_tensor(powers)
    assert packed.tolist() == [[0x7E7F8101, 0x82]]
    assert torch.equal(ours.unpack_ue8m0_from_int(packed)[:, :5], powers)


def test_the_settings_are_those_of_configure(gk, ours):
    every_sm = ours.get_num_sms()
    with gk.configure(max_sms=24, dependent_launch=False):
        assert (ours.get_num_sms(), ours.get_pdl()) == (24, False)
        ours.set_num_sms(40)
        ours.set_pdl(True)
        assert (ours.get_num_sms(), ours.get_pdl()) == (40, True)
        ours.set_num_sms(0)
        assert ours.get_num_sms() == every_sm


def test_bad_arguments_have_deep_gemms_names(ours, data):
    a, b, d = data.operand((M, K)), data.weight((N, K)), data.nans((M, N), BF16)
    stack, groups = data.weight((2, N, K)), data.indices([0] * 5)
    k_case = CASES["k_grouped_fp8_gemm_nt_contiguous"](data)
    k_grouped, k_d = ours.k_grouped_fp8_gemm_nt_contiguous, data.nans(k_case.d.shape, F32)
    for error, word, call in [
        (TypeError, "d", lambda: ours.fp8_gemm_nt(a, b, None)),
        (ValueError, "d", lambda: ours.fp8_gemm_nt(a, b, d[:5])),
        (TypeError, "b", lambda: ours.fp8_fp4_gemm_nt(a, (b[0].view(torch.uint8), b[1]), d)),
        (TypeError, r"b\.scale", lambda: ours.fp8_gemm_nt(a, (b[0], b[1].long()), d)),
        (ValueError, r"b\.scale", lambda: ours.fp8_gemm_nt(a, (b[0], b[1].int()), d)),
        (TypeError, "a", lambda: ours.bf16_gemm_nt(a, b, d)),
        (ValueError, r"b\.scale", lambda: ours.fp8_gemm_nt(a, b, d, recipe=(1, 1, 128))),
        (
            ValueError,
            r"a\.scale",
            lambda: ours.fp8_gemm_nt(a, b, d, None, None, (1, 32), (128, 128)),
        ),
        (
            ValueError,
            "grouped_layout",
            lambda: ours.m_grouped_fp8_gemm_nt_contiguous(a, stack, d, groups),
        ),
        (ValueError, "ks", lambda: k_grouped(*k_case.before, k_d, [128, 256], None)),
        (ValueError, "a", lambda: k_grouped(*k_case.before, k_d, [128, 128, 256], None)),
        (NotImplementedError, "ks", lambda: k_grouped(*k_case.before, k_d, None, None)),
        (ValueError, "expr", lambda: ours.fp8_einsum("ab,cb->ac", a, b, d)),
    ]:
        with pytest.raises(error, match=rf"^{word} "):
            call()
    assert_untouched(d)
    assert_untouched(k_d)


@pytest.mark.compile
@pytest.mark.parametrize(
    "name", ["fp8_gemm_nt", "m_grouped_fp8_gemm_nt_contiguous", "bf16_m_grouped_gemm_nt_masked"]
)
def test_a_compiled_call(ours, data, name):
    torch.compiler.reset()
    case = CASES[name](data)
    function = getattr(ours, name)
    compiled = torch.compile(lambda *given: function(*given), fullgraph=True, backend="aot_eager")
    expected = case.run(ours)
    compiled(*case.before, case.d, *case.after)
    assert_same_bits(case.d.cpu()[case.in_use], expected)
