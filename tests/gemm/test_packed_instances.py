"""The kernels that decode packed weights in their main loop, under every plan."""

from dataclasses import replace

import pytest
import torch

from ..promises.test_memory import peak_bytes
from ..support import reference
from ..support.checks import MOE_TOLERANCE, assert_close, expect, our_kernels_of
from ..support.data import BF16, E8M0, F16, F32
from ..support.formats import LEVELS, U8, WEIGHT_FORMATS, packed, packed_weights, random_codes
from ..support.reference import E4M3
from .test_instances import assert_all_plans_give

pytestmark = pytest.mark.gpu
both_types = pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
every_format = pytest.mark.parametrize("format", WEIGHT_FORMATS)


def decoding_plans(gk, x, weight, **options):
    """The portable ones, and on Hopper those of its own."""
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
    points = (
        (torch.arange(groups * n) // groups).to(U8).view(n, groups) if "uint" in format else None
    )
    if points is not None:
        points[:, 1] = 64 - points[:, 0] % 64 + points[:, 0] // 128 * 100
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
    x, turned = data.put(torch.eye(n, dtype=dtype)), weight.t()
    plans = decoding_plans(gk, x, turned)
    assert all("transposed" in plan for plan in plans)
    rows = data.put(expected.float() + 0.0)
    assert_all_plans_give(gk, plans, lambda out: gk.gemm(x, turned, out=out), rows)


@pytest.mark.parametrize("exponents, factor", [((0, 128), 2.0**60), ((128, 253), 2.0**-60)])
def test_mxfp4_takes_every_scale_that_leaves_it_finite(gk, data, exponents, factor):
    scale = torch.arange(*exponents, dtype=U8)[:, None].view(E8M0)
    codes = (torch.arange(32) % 16).repeat(len(scale), 1)
    expected = torch.tensor(list(LEVELS["mxfp4"]), dtype=torch.float64)[codes] * scale.double()
    weight = packed(gk, data, codes, "mxfp4", scale=scale)
    x = data.put(factor * torch.eye(32, dtype=BF16))
    columns = data.put((factor * expected.t()).float() + 0.0)
    assert_all_plans_give(
        gk, decoding_plans(gk, x, weight), lambda out: gk.gemm(x, weight, out=out), columns
    )


def test_mxfp4_takes_scales_that_rise_and_fall_along_a_row(gk, data):
    scale = torch.randint(100, 129, (40, 20), dtype=U8)
    scale[::3, 5:] += torch.randint(50, (14, 15), dtype=U8)
    codes, levels = random_codes((40, 640), "mxfp4")
    weight = packed(gk, data, codes, "mxfp4", scale=scale.view(E8M0))
    x = data.put(torch.eye(640, dtype=BF16))
    columns = data.put(reference.real((levels, scale.view(E8M0))).t().float() + 0.0)
    assert_all_plans_give(
        gk, decoding_plans(gk, x, weight), lambda out: gk.gemm(x, weight, out=out), columns
    )


@pytest.mark.parametrize("format", ["int4", "int8"])
def test_integers_take_every_bf16_scale_that_leaves_them_finite(gk, data, format):
    scale = (1.0078125 * 2.0 ** torch.arange(-120, 127).double())[:, None].to(BF16)
    levels = (torch.arange(32) % 3 - 1).repeat(len(scale), 1)
    weight = packed(gk, data, levels, format, scale=scale)
    x, expected = data.put(torch.eye(32, dtype=BF16)), (levels * scale.float()).t() + 0.0
    assert_all_plans_give(
        gk,
        decoding_plans(gk, x, weight),
        lambda out: gk.gemm(x, weight, out=out),
        data.put(expected),
    )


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
    x = data.put(torch.ones(1, 32, dtype=BF16))
    for plan in decoding_plans(gk, x, weight):
        with gk._tuning.forced(plan):
            assert gk.linear(x, weight).nan_to_num(-1, 0, 0).tolist() == [[32, -1, 32]]
    turned = gk.linear(data.put(torch.ones(1, 3, dtype=BF16)), weight.t())
    assert turned.isnan().all()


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
@pytest.mark.parametrize("epilogue", ["none", "c", "odd", "bias"])
@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize(
    "format, scale_type, block, dtype",
    [
        ("int4", F16, (1, 128), F16),
        ("uint4", F16, (1, 128), BF16),
        ("uint4", F32, (16, 64), F16),
        ("mxfp4", E8M0, (1, 32), BF16),
        ("uint8", BF16, (1, 64), BF16),
    ],
    ids=str,
)
def test_many_rows(gk, data, format, scale_type, block, dtype, turned, epilogue):
    m, n, k = 301, {"none": 296, "c": 298, "odd": 299, "bias": 448}[epilogue], 9 * 128 + 32
    k += 5 * (epilogue == "bias")  # which leaves the codes' rows unaligned
    shape, shuffled = ((k, n), False) if turned else ((n, k), epilogue == "odd")
    weight, values = exact_weights(gk, data, shape, format, block, scale_type, shuffled)
    weight, values = (weight.t(), values.t()) if turned else (weight, values)
    x, options = data.integers((m, k), dtype), {}
    if epilogue == "bias":
        options = {"bias": data.integers([n]), "alpha": 0.5}
    elif epilogue != "none":
        options = {"c": data.integers((m, n), dtype), "beta": 2.0}
    expected = data.put((expect(reference.gemm, x, values, **options) + 0.0).to(dtype))
    for max_sms in (None, 2):
        with gk.configure(max_sms=max_sms):
            plans = decoding_plans(gk, x, weight, **options)
            assert_all_plans_give(
                gk, plans, lambda out: gk.gemm(x, weight, out=out, **options), expected
            )


@pytest.mark.memcheck
@pytest.mark.parametrize("out_dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("turned", [False, True])
def test_groups_of_many_rows(gk, data, turned, out_dtype):
    shape = (4, 144, 416)
    weight, values = exact_weights(gk, data, shape, "uint4", (1, 32), BF16, shuffled=not turned)
    weight, values = (weight.t(), values.mT) if turned else (weight, values)
    x, ends = data.integers((600, values.shape[-1]), BF16), [1, 1, 170, 600]
    expected, offsets = reference.grouped_gemm(x.cpu(), values, ends) + 0.0, data.indices(ends)
    for max_sms in (None, 2):
        with gk.configure(max_sms=max_sms):
            assert_all_plans_give(
                gk,
                decoding_plans(gk, x, weight, offsets=offsets),
                lambda out: gk.grouped_gemm(x, weight, offsets, out=out),
                data.put(expected.to(out_dtype)),
            )


@pytest.mark.memcheck
@both_types
@pytest.mark.parametrize("m", [5, 300])
@pytest.mark.parametrize("inner", [200, 86])
@pytest.mark.parametrize("format", ["uint4", "nvfp4", "int8"])
def test_a_gate_inside_the_product(gk, data, format, inner, m, dtype):
    weight = packed_weights(gk, data, (2 * inner, 416), format)
    x, bias = data.normal((m, 416), dtype), data.normal([2 * inner])
    sums = expect(reference.gemm, x, weight.values.to(dtype), bias=bias)
    expected = reference.swiglu(*sums.chunk(2, -1))
    for plan in decoding_plans(gk, x, weight.operand):
        with gk._tuning.forced(plan):
            assert_close(gk.linear(x, weight.operand, bias, gated=True), expected)


@both_types
@pytest.mark.parametrize("m", [5, 300])
@pytest.mark.parametrize("inner", [200, 86])
@pytest.mark.parametrize("format", ["uint4", "nvfp4", "int8"])
def test_a_gate_takes_no_kernel_of_its_own(gk, data, format, inner, m, dtype):
    weight = packed_weights(gk, data, (2 * inner, 416), format).operand
    x = data.normal((m, 416), dtype)
    assert len(our_kernels_of(lambda: gk.linear(x, weight, gated=True, batch_invariant=True))) == 1


@pytest.mark.memcheck
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_a_gate_inside_the_experts_product(gk, data, format, interleaved):
    stacks = [packed_weights(gk, data, shape, format) for shape in [(3, 448, 160), (3, 160, 224)]]
    x, routing = data.normal((200, 160)), data.routing(200, 3, 2)
    options = {"interleaved": interleaved, "gate_up_bias": data.normal((3, 448))}
    gate = gk.GatedActivation("silu", alpha=1.702, gate_limit=1.0, up_limit=1.0, up_offset=1.0)

    def gated(gate, up):
        gate = gate.clamp(max=1)
        return gate * (1.702 * gate).sigmoid() * (up.clamp(-1, 1) + 1)

    plain = [stack.values.bfloat16() for stack in stacks]
    expected = expect(reference.moe, x, *plain, *routing, gated=gated, **options)
    layer = x, *[stack.operand for stack in stacks], *routing
    for kernels in ("portable", "auto"):
        with gk._tuning.forced(kernels):
            plans = set(gk._tuning.moe_plans(*layer)[1])
        for plan in plans:
            with gk._tuning.forced(f"{plan};{kernels}"):
                assert_close(gk.moe(*layer, activation=gate, **options), expected, MOE_TOLERANCE)


@pytest.mark.parametrize("kernels", ["portable", None])
@pytest.mark.parametrize("format", ["uint4", "nf4", "mxfp4", "nvfp4", "int8", "e4m3"])
def test_no_number_of_rows_makes_a_decoded_copy(gk, data, format, kernels):
    size = 2880
    weight = packed_weights(gk, data, (size, size), format).operand
    stack = packed_weights(gk, data, (2, 256, size), format).operand
    with gk._tuning.forced(kernels):
        x = data.normal((2048, size))
        assert peak_bytes(gk.linear, x, weight) < x.nbytes + size * size / 4
        assert peak_bytes(gk.linear, x[:1], weight, batch_invariant=True) < 16 * size
        result = gk.linear(x.requires_grad_(), weight)
        gradient = torch.ones_like(result)
        assert peak_bytes(torch.autograd.grad, result, x, gradient) < x.nbytes + size * size / 2
        x, counts = data.normal((2, 128, size)), data.indices([5, 128])
        assert peak_bytes(gk.grouped_gemm, x, stack, counts=counts) < 256 * size
