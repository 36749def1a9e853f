"""`pack`, `unpack`, `quantize_packed` and `stack_experts`."""

import re

import pytest
import torch

from tools.manifest import ROOT

from ..promises.test_memory import peak_bytes
from ..support import reference
from ..support.checks import assert_same_bits
from ..support.data import F32, FLOATS
from ..support.formats import (
    E2M1,
    I8,
    LEVELS,
    RANGES,
    U8,
    WEIGHT_FORMATS,
    assert_equal,
    packed,
    packed_weights,
)


def small_group(format):
    return min(WEIGHT_FORMATS[format].default_group, 32)


def test_the_first_element_takes_the_lowest_bits(gk, data):
    assert gk.pack(data.indices([1, -2, 7]), "int4").data.tolist() == [0xE1, 0x07]
    bits = data.indices([1, 0, 0, 0, 0, 0, 1, 1, 0, 1], torch.bool)
    assert gk.pack(bits, "binary").data.tolist() == [0xC1, 0x02]


@pytest.mark.parametrize("shape", [(3, 5, 37), (4, 64), (2, 0), (0, 3)], ids=str)
@pytest.mark.parametrize("format", ["int4", "uint4", "int8", "uint8", "binary"])
def test_unpack_undoes_packing(gk, data, format, shape):
    values = torch.randint(RANGES[format][0], RANGES[format][1] + 1, shape)
    ours, dtype = gk.pack(data.put(values), format), I8 if format.startswith("int") else U8
    by_numpy = [packed(gk, data, values, format, layout) for layout in ("padded", "transposed")]
    for operand in (ours, *by_numpy):
        assert operand.shape == shape
        assert_equal(gk.unpack(operand), values, dtype)
        assert_equal(gk.unpack(operand.t().to("cpu")), values.mT, dtype)


@pytest.mark.parametrize("dtype", [I8, U8, torch.int64], ids=str)
@pytest.mark.parametrize("format", ["int4", "uint4", "int8", "uint8", "binary"])
def test_pack_saturates(gk, data, format, dtype):
    values = torch.arange(-300, 300).to(dtype)
    result = gk.unpack(gk.pack(data.put(values), format))
    assert result.tolist() == values.long().clamp(*RANGES[format]).tolist()


def test_a_row_major_k_by_n_matrix_is_passed_transposed(gk, data):
    a, b, scale = torch.randint(-8, 8, (5, 64)), torch.randint(-8, 8, (64, 9)), torch.ones(1, 9) / 4
    weight = gk.pack(data.put(b), "int4", scale=data.put(scale)).t()
    result = gk.gemm(gk.pack(data.put(a), "int4"), weight, out_dtype=F32)
    assert_equal(result, a @ b / 4, F32)


def test_the_package_and_the_header_have_the_formats_of_this_table(gk):
    header = (ROOT / "gemm-kernels/include/gemm_kernels/base.h").read_text()
    codes = dict(re.findall(r"(GK_\w+) = (\d+)", header))
    ours = {name: row.code for name, row in gk._quantize.formats.FORMATS.items() if row.bits > 1}
    assert ours == {name: int(codes[row.constant]) for name, row in WEIGHT_FORMATS.items()}


@pytest.mark.parametrize(
    ("format", "group_size"),
    [(name, size) for name, row in WEIGHT_FORMATS.items() for size in (None, *row.other_groups)],
)
def test_quantize_packed_picks_the_nearest_level(gk, data, format, group_size):
    row = WEIGHT_FORMATS[format]
    size = None if group_size == -1 else group_size or row.default_group
    for shape, dtype in zip([(9, 256), (2, 5, 203), (1, 1)], FLOATS, strict=True):
        x = torch.randn(shape).to(dtype)
        weight = gk.quantize_packed(data.put(x), format, group_size=group_size).to("cpu")
        assert (weight.format, weight.shape) == (format, shape)

        x, groups = x.double(), x.double().split(size or shape[-1], -1)
        amax = torch.stack([group.abs().amax(-1) for group in groups], -1)
        span = [group.amax(-1).clamp(min=0) - group.amin(-1).clamp(max=0) for group in groups]
        scale = row.scale(amax, torch.stack(span, -1))
        assert weight.scale.dtype == (row.scale_type if row.scale_type.itemsize == 1 else F32)
        factor = 1.0
        if row.has_global_scale:
            factor = weight.global_scale
            torch.testing.assert_close(factor, x.abs().amax((-2, -1), True).float() / (6 * 448))
            scale = (scale.float() / factor).clamp(max=448).to(row.scale_type).double()
        torch.testing.assert_close(weight.scale.float(), scale.float())

        levels = torch.tensor(list(LEVELS[format]), dtype=torch.float64).nan_to_num(0)
        if "uint" in format:
            levels = levels - reference.spread(weight.zero_point, shape)[..., None]
        step = reference.spread(scale, shape) * factor
        least = (levels * step[..., None] - x[..., None]).abs().amin(-1)
        error = (gk.dequantize(weight, F32) - x).abs()
        assert (error <= least + 1e-5 * step * len(LEVELS[format]) / 16).all()
        assert "int" not in format or (error <= 0.5001 * step).all()


def test_mxfp4_rounds_ties_to_even_and_saturates(gk, data):
    x = torch.tensor([[0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 7.9, -0.75, -2.5, *E2M1]])
    result = gk.dequantize(gk.quantize_packed(data.put(x), "mxfp4"), F32)
    assert result.tolist() == [[0, 1, 1, 2, 2, 4, 4, 6, -1, -2, *E2M1]]


@pytest.mark.parametrize("format", WEIGHT_FORMATS)
def test_zeros_stay_zeros_and_faults_stay_visible(gk, data, format):
    x = torch.zeros(3, 64)
    x[1, 3], x[2, 40] = float("nan"), float("inf")
    result = gk.dequantize(
        gk.quantize_packed(data.put(x), format, group_size=small_group(format)), F32
    ).cpu()
    groups = result.view(3, 2, 32)
    assert groups.isfinite().all(-1).tolist() == [[True, True], [False, True], [True, False]]
    assert not groups[0].any()


@pytest.mark.parametrize("shape", [(0, 64), (4, 0), (0, 4, 64), (2, 0, 64)], ids=str)
@pytest.mark.parametrize("format", WEIGHT_FORMATS)
def test_quantize_packed_takes_empty_weights(gk, data, format, shape):
    assert gk.dequantize(gk.quantize_packed(data.normal(shape), format)).shape == shape


@pytest.mark.parametrize("format", WEIGHT_FORMATS)
def test_stack_experts(gk, data, format):
    def matrix(**options):
        return packed_weights(gk, data, (5, 67), format, **options)

    shuffled = matrix(shuffled=True)
    experts = [(matrix(), matrix(layout="transposed")), (shuffled, shuffled)]
    stack = gk.stack_experts([[half.operand for half in halves] for halves in experts])
    expected = torch.stack([torch.cat([half.values for half in halves]) for halves in experts])
    assert_same_bits(gk.dequantize(stack, F32), expected)


@pytest.mark.raw_memory
@pytest.mark.parametrize(
    ("shape", "group_size"),
    [((512, 1024), None), ((3, 100, 1001), 32), ((2, 1 << 17), 32)],
    ids=str,
)
@pytest.mark.parametrize("format", WEIGHT_FORMATS)
def test_quantize_packed_takes_less_than_twice_the_weights_memory(
    gk, data, format, shape, group_size
):
    weight, group_size = data.normal(shape), group_size and small_group(format)
    assert peak_bytes(gk.quantize_packed, weight, format, group_size=group_size) < 2 * weight.nbytes


@pytest.mark.parametrize("format", WEIGHT_FORMATS)
def test_quantize_packed_gives_a_group_the_same_bits_wherever_it_lies(gk, data, format):
    weight = data.normal((2, 3, 32 * 150))
    weight[:, 0, 0] = 9  # so that every matrix has the same global scale
    whole, groups = (
        gk.dequantize(gk.quantize_packed(one, format, group_size=small_group(format)), F32)
        for one in (weight, weight.view(-1, 32))
    )
    assert torch.equal(whole, groups.view_as(whole))


def test_stacked_experts_keep_each_parts_global_scale(gk, data):
    parts = [gk.quantize_packed(data.normal((5, 48), spread=3.0**i), "nvfp4") for i in range(4)]
    values = torch.cat([gk.dequantize(part, F32) for part in parts])
    for experts, rows in ((parts, 1), ([parts[:2], parts[2:]], 10)):
        stack = gk.stack_experts(experts)
        assert stack.global_scale.shape == (len(experts), rows, 1)
        assert_same_bits(gk.dequantize(stack, F32).flatten(0, 1), values)


@pytest.mark.parametrize("size", [16, 96, 256, 7, -1])
@pytest.mark.parametrize("format", ["int4", "int8"])
def test_packed_by_follows_a_given_rule(gk, data, format, size):
    def rule(groups, levels, global_scale):
        scale = groups.abs().amax(-1, True) / global_scale / levels().max()
        return (groups / global_scale / scale).floor(), scale, None

    x, factor = torch.randn(2, 3, 1500), 2.0 ** torch.randint(-3, 3, (2, 3, 1))
    weight = gk._quantize.four_bit.packed_by(data.put(x), format, size, rule, data.put(factor))
    groups = x.split(size if size > 0 else 1500, -1)
    steps = [group.abs().amax(-1, True).expand_as(group) for group in groups]
    step = torch.cat(steps, -1) / max(LEVELS[format])
    torch.testing.assert_close(gk.dequantize(weight, F32).cpu(), (x / step).floor() * step)
