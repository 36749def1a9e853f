"""The kernels that decode packed weights in their main loop, under every plan."""

from dataclasses import replace

import pytest
import torch

from ..promises.test_memory import peak_bytes
from ..support import reference
from ..support.checks import assert_close, assert_exact, need_hopper
from ..support.data import BF16, E8M0, F16, F32
from ..support.formats import LEVELS, U8, WEIGHT_FORMATS, packed, packed_weights, random_codes
from ..support.reference import E4M3
from .test_instances import assert_all_plans_give

pytestmark = pytest.mark.gpu
both_types = pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
every_format = pytest.mark.parametrize("format", WEIGHT_FORMATS)


def decoding_plans(gk, x, weight, **options):
    """Those of the streamed kernel, and on Hopper those of its own."""
    with gk._tuning.forced("portable"):
        plans = gk._tuning.candidates(x, weight, **options)
    assert plans and all(
        plan.split("-")[1] in ("4bit", "int4", "mxfp4", "nvfp4", "8bit") for plan in plans
    )
    return plans + [p for p in gk._tuning.candidates(x, weight, **options) if p not in plans]


@both_types
@pytest.mark.parametrize(
    "group, layout",
    [(16, "transposed"), (32, "contiguous"), (64, "transposed"), (128, "contiguous")],
)
@pytest.mark.parametrize("scale_type", [F32, BF16, F16, E8M0], ids=str)
@every_format
def test_each_weight_is_rounded_once_to_the_tokens_type(
    gk, data, format, scale_type, group, layout, dtype
):
    shape = n, k = 256, 3 * max(group, 32)
    (codes, levels), groups = random_codes(shape, format), k // group
    scale = (2 ** (12 * torch.rand(n, groups) - 10)).to(scale_type)
    # Every zero point that the type can hold, and not only those that checkpoints have.
    points = (torch.arange(groups * n) % 256).to(U8).view(n, groups) if "uint" in format else None
    levels = levels if points is None else levels - reference.spread(points, shape)
    expected = (levels * reference.spread(scale.float(), shape)).to(dtype)
    weight = replace(
        packed(gk, data, codes, format),
        scale=data.put(scale, layout),
        zero_point=None if points is None else data.put(points, layout),
    )
    for first in range(0, k, 96):
        x = data.put(torch.eye(k, dtype=dtype)[first : first + 96])
        columns = data.put(expected.t()[first : first + 96].float() + 0.0)
        assert_all_plans_give(
            gk, decoding_plans(gk, x, weight), lambda out, x=x: gk.gemm(x, weight, out=out), columns
        )


@pytest.mark.parametrize("exponents, factor", [((0, 128), 2.0**60), ((128, 253), 2.0**-60)])
def test_mxfp4_takes_every_scale_that_leaves_it_finite(gk, data, exponents, factor):
    scale = torch.arange(*exponents, dtype=U8)[:, None].view(E8M0)
    codes = (torch.arange(32) % 16).repeat(len(scale), 1)
    expected = torch.tensor(list(LEVELS["mxfp4"]), dtype=torch.float64)[codes] * scale.double()
    weight = packed(gk, data, codes, "mxfp4", scale=scale)
    x = data.put(factor * torch.eye(32, dtype=BF16))
    decoding_plans(gk, x, weight)
    assert_exact(gk.gemm(x, weight, out_dtype=F32), factor * expected.t())


@both_types
@pytest.mark.memcheck
@pytest.mark.parametrize("layout", ["contiguous", "transposed", "misaligned"])
def test_nvfp4_is_exact_with_every_scale(gk, data, layout, dtype):
    scale = torch.stack([random_codes([1000], "e4m3")[1] for _ in range(6)], 1).to(E4M3)
    codes, levels = random_codes((1000, 96), "nvfp4")
    factor = 0.5 + torch.rand(1000, 1)
    weight = replace(
        packed(gk, data, codes, "nvfp4", global_scale=factor), scale=data.put(scale, layout)
    )
    x = data.put(torch.eye(96, dtype=dtype))
    plans = decoding_plans(gk, x, weight)
    assert any("lean" in plan for plan in plans) == (layout == "contiguous")
    expected = (reference.real((levels, scale)) * factor).t().float() + 0.0
    assert_all_plans_give(gk, plans, lambda out: gk.gemm(x, weight, out=out), data.put(expected))


@pytest.mark.memcheck
@pytest.mark.parametrize("format", ["uint8", "e4m3"])
def test_8_bit_weights_stream_with_blocks_of_rows(gk, data, format):
    weight, x = packed_weights(gk, data, (300, 144), format, (128, 128)), torch.randn(9, 144).half()
    decoding_plans(gk, data.put(x), weight.operand)
    assert_close(gk.linear(data.put(x), weight.operand), reference.gemm(x, weight.values.half()))


def test_a_nan_scale_of_mxfp4_reaches_its_own_column_alone(gk, data):
    scale = torch.tensor([[127], [255], [127]], dtype=U8).view(E8M0)
    weight = packed(gk, data, torch.full((3, 32), 2), "mxfp4", scale=scale)
    result = gk.linear(data.put(torch.ones(1, 32, dtype=BF16)), weight)
    assert result.nan_to_num(-1, 0, 0).tolist() == [[32, -1, 32]]


def exact_weights(gk, data, shape, format, block, scale_type, shuffled=False):
    """Their products with small integers are exact in any order."""
    weight = packed_weights(gk, data, shape, format, block, shuffled=shuffled).operand
    scale = 2.0 ** torch.randint(-2, 2, weight.scale.shape)
    weight = replace(weight, scale=data.put(scale.to(scale_type)), global_scale=None)
    return weight, gk.dequantize(weight.to("cpu"), F32)


@both_types
@pytest.mark.parametrize("max_sms", [None, 2])
@pytest.mark.parametrize("m", [1, 9, 37])
@pytest.mark.parametrize(
    "block", [(1, 16), (1, 32), (1, 64), (1, 128), (1, None), (None, None)], ids=str
)
@pytest.mark.parametrize(
    "format, scale_type",
    [
        ("int4", BF16),
        ("int4", F32),
        ("uint4", F16),
        ("uint4", F32),
        ("mxfp4", E8M0),
        ("nvfp4", E4M3),
        ("int8", F32),
        ("uint8", BF16),
    ],
    ids=str,
)
def test_dense(gk, data, format, scale_type, block, m, max_sms, dtype):
    n, k = 107, 33 * 128 + 96
    weight, values = exact_weights(gk, data, (n, k), format, block, scale_type, shuffled=m == 9)
    x, bias = data.integers((m, k), dtype), data.integers([n])
    expected = data.put((reference.gemm(x.cpu(), values, bias=bias.cpu()) + 0.0).to(F32))
    with gk.configure(max_sms=max_sms):
        plans = decoding_plans(gk, x, weight)
        assert_all_plans_give(
            gk, plans, lambda out: gk.gemm(x, weight, bias=bias, out=out), expected
        )


@pytest.mark.memcheck
@both_types
@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("group", [16, 64])
@every_format
def test_ragged_products(gk, data, format, group, shuffled, dtype):
    stack = packed_weights(gk, data, (4, 37, 160), format, (1, group), shuffled=shuffled)
    x, ends, values = torch.randn(45, 160).to(dtype), [1, 1, 20, 45], stack.values.to(dtype)
    decoding_plans(gk, data.put(x), stack.operand, offsets=data.indices(ends))
    result = gk.grouped_gemm(data.put(x), stack.operand, data.indices(ends))
    assert_close(result, reference.grouped_gemm(x, values, ends))

    x, counts = torch.randn(4, 19, 160).to(dtype), [19, 0, 7, 17]
    used = torch.arange(19) < torch.tensor(counts)[:, None]
    result = gk.grouped_gemm(data.put(x), stack.operand, counts=data.indices(counts))
    assert_close(result, reference.gemm(x, values) * used[..., None])

    weight = packed_weights(gk, data, (5, 32), format, shuffled=shuffled)
    x = torch.randn(3, 32).to(dtype)
    result = gk.linear(data.put(x, "transposed"), weight.operand)
    assert_close(result, reference.gemm(x, weight.values.to(dtype)))


@pytest.mark.memcheck
def test_a_wrong_order_writes_nothing_out_of_bounds(gk, data):
    weight = packed_weights(gk, data, (5, 64), "uint4")
    order = torch.arange(64, dtype=torch.int32)
    order[0], order[63] = -(2**31), 2**31 - 1
    x = torch.randn(3, 64).half()
    result = gk.linear(data.put(x), replace(weight.operand, order=data.put(order)))
    assert_close(result, reference.gemm(x, weight.values.half()))


@pytest.mark.parametrize("shuffled", [False, True])
@every_format
def test_few_rows_make_no_decoded_copy(gk, data, format, shuffled):
    size = 2880
    weight = packed_weights(gk, data, (size, size), format, shuffled=shuffled).operand
    assert peak_bytes(gk.linear, data.normal((16, size)), weight) < size * size / 16
    experts = [
        packed_weights(gk, data, shape, format, shuffled=shuffled).operand
        for shape in [(4, 192, size), (4, size, 96)]
    ]
    layer = data.normal((2, size)), *experts, *data.routing(2, 4, 2)
    assert peak_bytes(gk.moe, *layer, interleaved=True) < 4 * size * 96 / 8


@pytest.mark.memcheck
@pytest.mark.parametrize("epilogue", ["none", "c", "odd"])
@pytest.mark.parametrize(
    "format, scale_type, block, dtype",
    [
        ("int4", F16, (1, 128), F16),
        ("uint4", F16, (1, 128), BF16),
        ("uint4", F32, (16, 64), F16),
        ("mxfp4", E8M0, (1, 32), BF16),
    ],
    ids=str,
)
def test_many_rows(gk, data, format, scale_type, block, dtype, epilogue):
    need_hopper(gk, data)
    m, n, k = 150, 298 + (epilogue == "odd"), 9 * 128 + 32
    weight, values = exact_weights(gk, data, (n, k), format, block, scale_type, epilogue == "odd")
    x, c = data.integers((m, k), dtype), data.integers((m, n), dtype)
    options = {} if epilogue == "none" else {"c": c, "beta": 2.0}
    sums = reference.gemm(x.cpu(), values) + (2 * c.cpu().double() if options else 0.0)
    expected = data.put(sums.to(dtype))
    for max_sms in (None, 2):
        with gk.configure(max_sms=max_sms):
            plans = gk._tuning.candidates(x, weight, **options)
            assert all(".4bit" in plan for plan in plans)
            assert_all_plans_give(
                gk, plans, lambda out: gk.gemm(x, weight, out=out, **options), expected
            )


@pytest.mark.memcheck
def test_groups_of_many_rows(gk, data):
    need_hopper(gk, data)
    weight, values = exact_weights(gk, data, (4, 140, 416), "uint4", (1, 32), BF16, shuffled=True)
    x, ends = data.integers((300, 416), BF16), [1, 1, 170, 300]
    expected, offsets = reference.grouped_gemm(x.cpu(), values, ends) + 0.0, data.indices(ends)
    plans = gk._tuning.candidates(x, weight, offsets=offsets)
    assert_all_plans_give(
        gk,
        plans,
        lambda out: gk.grouped_gemm(x, weight, offsets, out=out),
        data.put(expected.float()),
    )


@pytest.mark.parametrize("format", ["uint4", "nf4", "mxfp4", "nvfp4"])
def test_hopper_makes_no_decoded_copy_of_4_bits(gk, data, format):
    need_hopper(gk, data)
    size = 2880
    weight = packed_weights(gk, data, (size, size), format).operand
    stack = packed_weights(gk, data, (2, 256, size), format).operand
    assert peak_bytes(gk.linear, data.normal((200, size)), weight) < size * size / 4
    assert peak_bytes(gk.linear, data.normal((1, size)), weight, batch_invariant=True) < 16 * size
    x, counts = data.normal((2, 128, size)), data.indices([5, 128])
    assert peak_bytes(gk.grouped_gemm, x, stack, counts=counts) < 256 * size
