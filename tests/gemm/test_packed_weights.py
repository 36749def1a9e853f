"""Packed weights beside plain floats, against float64."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from ..support import reference
from ..support.checks import MOE_TOLERANCE, assert_close, assert_exact, assert_same_bits
from ..support.data import BF16, F16, F32, FLOATS, LAYOUTS
from ..support.formats import LEVELS, WEIGHT_FORMATS, packed, packed_weights, random_codes
from ..support.reference import E4M3

every_format = pytest.mark.parametrize("format", WEIGHT_FORMATS)


@every_format
def test_every_code_has_its_value(gk, data, format):
    levels = torch.tensor(LEVELS[format], dtype=F32)
    result = gk.dequantize(packed(gk, data, torch.arange(len(levels)), format), F32).cpu()
    assert torch.equal(result.isnan(), levels.isnan())
    assert_same_bits(result[~levels.isnan()], levels[~levels.isnan()])


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
@every_format
def test_dequantize(gk, data, format, layout, shuffled):
    cases = [((37, 256), (1, 128)), ((3, 9, 139), (1, 32)), ((70, 72), (64, 1))]
    cases += [((2, 35, 48), (1, 16)), ((40, 40), (16, 16)), ((3, 17), (1, 16))]
    for (shape, block), dtype in zip(cases, 2 * FLOATS, strict=True):
        weight = packed_weights(gk, data, shape, format, block, layout, shuffled)
        assert_same_bits(gk.dequantize(weight.operand, dtype), weight.values.to(dtype))


@pytest.mark.parametrize("layout", ["contiguous", "transposed", "padded"])
@pytest.mark.memcheck
def test_dequantize_with_more_axes(gk, data, layout):
    weight = packed_weights(gk, data, (4, 5, 3, 64), "mxfp4", layout=layout)
    assert_same_bits(gk.dequantize(weight.operand, F32), weight.values)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@every_format
def test_linear(gk, data, format, dtype):
    cases = [(1, 576, 704, (1, 128)), (130, 41, 203, (1, None)), (16, 7, 1, (None, None))]
    for turn, (m, n, k, block) in enumerate(cases):
        weight = packed_weights(gk, data, (n, k), format, block, LAYOUTS[turn], shuffled=turn == 0)
        x, bias = torch.randn(2, m, k).to(dtype), torch.randn(n)
        result = gk.linear(data.put(x), weight.operand, data.put(bias), activation="silu")
        assert result.dtype == dtype
        expected = reference.gemm(x, weight.values.to(dtype), bias=bias, activation="silu")
        assert_close(result, expected)


@every_format
def test_gemm(gk, data, format):
    weight = packed_weights(gk, data, (136, 256), format)
    x, c = torch.randn(9, 256).half(), torch.randn(9, 136)
    assert_close(gk.gemm(data.put(x), weight.operand), reference.gemm(x, weight.values.half()))
    out = data.put(c)
    gk.gemm(data.put(x), weight.operand, c=out, out=out, alpha=2, beta=0.5)
    assert_close(out, reference.gemm(x, weight.values.half(), c=c, alpha=2, beta=0.5))


@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 32), (3, 0, 32), (3, 8, 0)])
def test_empty_axes(gk, data, m, n, k):
    weight = gk.quantize_packed(data.normal((n, k)), "uint4")
    bias = data.normal([n])
    assert_same_bits(gk.linear(data.normal((m, k)), weight, bias), bias.expand(m, n).contiguous())


@every_format
def test_grouped_gemm(gk, data, format):
    b = packed_weights(gk, data, (3, 72, 200), format, shuffled="uint" in format)
    a, ends = torch.randn(64, 200).bfloat16(), [16, 16, 40]
    result = gk.grouped_gemm(data.put(a), b.operand, data.indices(ends))
    assert_close(result, reference.grouped_gemm(a, b.values.bfloat16(), ends))
    assert not result[40:].any()

    a, counts = torch.randn(3, 20, 200).half(), [20, 0, 7]
    used = torch.arange(20) < torch.tensor(counts)[:, None]
    result = gk.grouped_gemm(data.put(a), b.operand, counts=data.indices(counts))
    assert_close(result, reference.gemm(a, b.values.half()) * used[..., None])


def check_moe(gk, data, gate_up, down, tokens, dtype, activation="silu", **options):
    x = torch.randn(tokens, gate_up.values.shape[-1]).to(dtype)
    ids, weights = torch.randint(-1, 5, (tokens, 3)), torch.rand(tokens, 3)  # some name no expert
    ids[0, :2] = 1
    plain = gate_up.values.to(dtype), down.values.to(dtype)
    gated = activation if callable(activation) else reference.swiglu
    expected = reference.moe(x, *plain, ids, weights, gated=gated, **options)
    options = {key: data.put(v) if torch.is_tensor(v) else v for key, v in options.items()}
    layer = data.put(x), gate_up.operand, down.operand, data.put(ids), data.put(weights)
    result = gk.moe(*layer, activation=activation, **options)
    assert result.dtype == dtype
    assert_close(result, expected, MOE_TOLERANCE)


@pytest.mark.parametrize(("tokens", "dtype"), [(2, BF16), (400, BF16), (9, F16)], ids=str)
@pytest.mark.parametrize("interleaved", [False, True])
@every_format
def test_moe(gk, data, format, interleaved, tokens, dtype):
    gate_up, down = (
        packed_weights(gk, data, shape, format, shuffled="uint" in format)
        for shape in [(4, 192, 160), (4, 160, 96)]
    )
    biases = {"gate_up_bias": torch.randn(4, 192), "down_bias": torch.randn(4, 160)}
    check_moe(gk, data, gate_up, down, tokens, dtype, interleaved=interleaved, **biases)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.memcheck
def test_moe_whose_halves_begin_within_a_byte(gk, data, interleaved):
    gate_up = packed_weights(gk, data, (4, 2 * 37, 75), "nf4", layout="transposed")
    down = packed_weights(gk, data, (4, 75, 37), "uint4", (1, None))
    check_moe(gk, data, gate_up, down, 11, BF16, interleaved=interleaved)


def test_moe_with_a_custom_activation(gk, data):
    if data.device == "cuda":
        pytest.importorskip("cutlass")
    gate_up, down = (
        packed_weights(gk, data, shape, "uint4") for shape in [(4, 128, 96), (4, 96, 64)]
    )
    check_moe(gk, data, gate_up, down, 7, BF16, activation=lambda gate, up: F.relu(gate) * up)


@pytest.mark.memcheck
def test_a_wrong_order_reads_nothing_out_of_bounds(gk, data):
    weight = packed_weights(gk, data, (5, 64), "uint4")
    order = torch.randint(-(2**31), 2**31, [64])
    result = gk.dequantize(replace(weight.operand, order=data.put(order.int())), F32)
    assert_same_bits(result, weight.values[:, order.clamp(0, 63)])


@pytest.mark.memcheck
@pytest.mark.parametrize("m", [3, 40, 300])
@pytest.mark.parametrize("k", [64, 4640])
def test_an_order_with_repeats_and_strays_picks_its_columns(gk, data, m, k):
    """Small integers, which leave no rounding to tell how the columns were brought together."""
    codes, x = torch.randint(-8, 8, (2, 24, k)), torch.randint(-3, 4, (m, k)).half()
    order = torch.randint(-3, k + 3, (2, k))
    values = codes.gather(-1, order.clamp(0, k - 1)[:, None].expand_as(codes))
    stack = replace(gk.pack(data.put(codes), "int4"), order=data.put(order.int()))
    stack = replace(stack, scale=data.put(torch.ones(2, 24, 1).half()))
    first = replace(stack, data=stack.data[0], scale=stack.scale[0], order=stack.order[0])
    assert_exact(gk.linear(data.put(x), first), reference.gemm(x, values[0]))
    result = gk.grouped_gemm(data.put(x), stack, data.indices([1, m]))
    assert_exact(result, reference.grouped_gemm(x, values, [1, m]))


def test_a_rows_bits_do_not_depend_on_the_batch(gk, data):
    x, weight = data.normal((300, 512)), packed_weights(gk, data, (136, 512), "uint4").operand
    whole = gk.linear(x, weight, batch_invariant=True)
    for m in (1, 31, 32):
        assert_same_bits(gk.linear(x[:m], weight, batch_invariant=True), whole[:m])


def test_a_value_that_is_not_finite_stays_in_its_row(gk, data):
    x, weight = data.normal((5, 256)), packed_weights(gk, data, (40, 256), "nf4").operand
    clean = gk.linear(x, weight)
    x[2, 7] = float("nan")
    result = gk.linear(x, weight)
    assert result[2].isnan().all()
    assert_same_bits(result[[0, 1, 3, 4]], clean[[0, 1, 3, 4]])


@pytest.mark.parametrize("m", [3, 130])
@pytest.mark.parametrize("block", [(1, 16), (16, 16), (128, 128)], ids=str)
@every_format
def test_blocks(gk, data, format, block, m):
    weight, x = packed_weights(gk, data, (200, 352), format, block), torch.randn(m, 352).half()
    assert_close(gk.linear(data.put(x), weight.operand), reference.gemm(x, weight.values.half()))


@pytest.mark.parametrize("block", [(1, 16), (16, None)], ids=str)
def test_int4_with_blocks_of_16_beside_int8(gk, data, block):
    weight, a = packed_weights(gk, data, (40, 96), "int4", block), torch.randint(-9, 9, (5, 96))
    result = gk.gemm(data.put(a.to(torch.int8)), weight.operand, out_dtype=F32)
    assert_close(result, reference.gemm(a, weight.values))


@pytest.mark.parametrize("m", [3, 130])
@every_format
def test_e4m3_scales(gk, data, format, m):
    (codes, levels), x = random_codes((40, 96), format), torch.randn(m, 96).bfloat16()
    scale = (0.5 + torch.rand(40, 3)).to(E4M3)
    values = (levels * reference.spread(scale.float(), levels.shape)).bfloat16()
    result = gk.linear(data.put(x), packed(gk, data, codes, format, scale=scale))
    assert_close(result, reference.gemm(x, values))


@pytest.mark.parametrize(("format", "dtype"), [("int8", torch.int8), ("e4m3", E4M3)], ids=str)
def test_bytes_may_keep_their_own_type(gk, data, format, dtype):
    weight, x = packed_weights(gk, data, (40, 96), format).operand, data.normal((3, 96))
    typed = replace(weight, data=weight.data.view(dtype))
    assert_same_bits(gk.linear(x, typed), gk.linear(x, weight))
    assert_same_bits(gk.unpack(typed), gk.unpack(weight))


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("block", [(1, 32), (16, 64), (1, None)], ids=str)
@every_format
def test_the_gradient_of_the_input(gk, data, format, block, shuffled, dtype):
    weight = packed_weights(gk, data, (75, 166), format, block, shuffled=shuffled)
    x, gradient = data.normal((37, 166), dtype).requires_grad_(), data.normal((37, 75), dtype)
    gk.linear(x, weight.operand).backward(gradient)
    assert_close(x.grad, reference.gemm(gradient.cpu(), weight.values.to(dtype).t()))


@pytest.mark.parametrize("format", ["uint4", "nvfp4"])
def test_the_gradient_through_experts_that_have_orders_of_their_own(gk, data, format):
    shapes = [(3, 128, 96), (3, 96, 64)]
    stacks = [packed_weights(gk, data, shape, format, shuffled=True) for shape in shapes]
    x, gradient, routing = data.normal((21, 96)), data.normal((21, 96)), data.routing(21, 3, 2)
    gk.moe(x.requires_grad_(), *[each.operand for each in stacks], *routing).backward(gradient)
    exact = x.detach().cpu().double().requires_grad_()
    plain = [each.values.bfloat16() for each in stacks]
    reference.moe(exact, *plain, *[part.cpu() for part in routing]).backward(
        gradient.cpu().double()
    )
    assert_close(x.grad, exact.grad, MOE_TOLERANCE)
