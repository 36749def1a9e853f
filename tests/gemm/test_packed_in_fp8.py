"""4-bit weights with `compute_dtype`: both sides are rounded to FP8."""

import pickle
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from ..promises.test_memory import peak_bytes
from ..support import reference
from ..support.checks import MOE_TOLERANCE, assert_close, assert_same_bits, expect
from ..support.data import BF16, E8M0, F16, F32
from ..support.formats import packed, packed_weights, random_codes, random_zero_points
from ..support.reference import E4M3
from .test_packed_instances import decoding_plans

FORMATS = ["int4", "uint4", "nf4", "fp4", "mxfp4", "nvfp4"]
every_format = pytest.mark.parametrize("format", FORMATS)


def weight_in_fp8(gk, data, shape, format, group=32, scale_type=None, shuffled=False):
    """The operand, and the values that the manual says it is multiplied with."""
    codes, levels = random_codes(shape, format)
    scale_type = scale_type or {"mxfp4": E8M0, "nvfp4": E4M3}.get(format, F16)
    counts = reference.scale_shape(shape, (1, group))
    scale = (2 ** (4 * torch.rand(counts) - 5)).to(scale_type)
    points, order = random_zero_points(counts, format), None
    levels = levels if points is None else levels - reference.spread(points, shape)
    factors = scales = reference.spread(scale.float(), shape).expand(shape)
    if counts[-1] > 1 and group < 128:
        largest = F.pad(scales, (0, -shape[-1] % 128)).unflatten(-1, (-1, 128)).amax(-1)
        factors = reference.spread(largest.double().log2().ceil().exp2().float(), shape)
    global_scale = (0.5 + torch.rand(*shape[:-1], 1)) / shape[-1] ** 0.5
    values = (levels * (scales / factors)).to(E4M3).double() * factors * global_scale
    if shuffled:
        order = torch.rand(*shape[:-2], shape[-1]).argsort(-1)
        values, order = values.gather(-1, order.unsqueeze(-2).expand(shape)), order.int()
    parts = {"scale": scale, "zero_point": points, "order": order, "global_scale": global_scale}
    return replace(packed(gk, data, codes, format, **parts), compute_dtype=E4M3), values


def in_fp8(x):
    return reference.real(reference.quantize(x.cpu(), E4M3, (1, None)))


def plans_of(gk, data, x, weight, **options):
    return decoding_plans(gk, x, weight, **options) if data.device == "cuda" else [None]


@pytest.mark.parametrize("scale_type", [F32, BF16, E8M0, E4M3], ids=str)
@pytest.mark.parametrize("group", [16, 32, 64, 128, None])
@every_format
def test_each_weight_has_its_documented_value(gk, data, format, group, scale_type):
    weight, values = weight_in_fp8(gk, data, (70, 352), format, group, scale_type)
    x = data.put(448 * torch.eye(352, dtype=BF16))
    for plan in plans_of(gk, data, x, weight):
        with gk._tuning.forced(plan):
            result = gk.gemm(x, weight, out_dtype=F32)
        torch.testing.assert_close(result.cpu().double(), 448 * values.t(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("format", ["int4", "uint4", "mxfp4"])
def test_usual_integers_and_mxfp4_are_not_rounded(gk, data, format):
    weight = gk.quantize_packed(data.normal((40, 256)), format)
    x = data.put(448 * torch.eye(256, dtype=BF16))
    result = gk.gemm(x, replace(weight, compute_dtype=E4M3), out_dtype=F32)
    torch.testing.assert_close(result.t(), 448 * gk.dequantize(weight, F32), rtol=1e-6, atol=0)


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("m, n, k", [(1, 5, 19), (301, 296, 1184), (40, 299, 1026)])
@pytest.mark.parametrize("format, group", [("uint4", 128), ("mxfp4", 32), ("nvfp4", 16)])
def test_linear(gk, data, format, group, m, n, k, dtype):
    weight, values = weight_in_fp8(gk, data, (n, k), format, group, shuffled=m == 40)
    x, bias = data.normal((m, k), dtype), data.normal([n])
    x[::3] /= 100
    expected = reference.gemm(in_fp8(x), values, bias=bias.cpu())
    for plan in plans_of(gk, data, x, weight):
        with gk._tuning.forced(plan):
            assert_close(gk.linear(x, weight, bias), expected)
    plain = replace(weight, compute_dtype=None)
    assert_same_bits(gk.linear(x, plain, bias, compute_dtype=E4M3), gk.linear(x, weight, bias))


@pytest.mark.memcheck
@pytest.mark.parametrize("m", [3, 200])
def test_the_steps_around_the_product(gk, data, m):
    weight, values = weight_in_fp8(gk, data, (400, 256), "int4", 128)
    x, residual = data.normal((m, 256)), data.normal((m, 400))
    sums = reference.gemm(in_fp8(x), values)
    assert_close(gk.linear(x, weight, residual=residual), sums + residual.cpu())
    gated = gk.linear(x, weight, gated=True, batch_invariant=True)
    assert_close(gated, reference.swiglu(*sums.chunk(2, -1)))
    assert_same_bits(gk.linear(x[:1], weight, gated=True, batch_invariant=True), gated[:1])


@pytest.mark.memcheck
@pytest.mark.parametrize("shuffled", [False, True])
def test_grouped_gemm(gk, data, shuffled):
    weight, values = weight_in_fp8(gk, data, (4, 144, 416), "mxfp4", shuffled=shuffled)
    x, ends = data.normal((500, 416)), [1, 1, 170, 490]
    expected, offsets = reference.grouped_gemm(in_fp8(x), values, ends), data.indices(ends)
    for plan in plans_of(gk, data, x, weight, offsets=offsets):
        with gk._tuning.forced(plan):
            assert_close(gk.grouped_gemm(x, weight, offsets), expected)

    x, counts = data.normal((4, 19, 416)), [19, 0, 7, 17]
    used = torch.arange(19) < torch.tensor(counts)[:, None]
    result = gk.grouped_gemm(x, weight, counts=data.indices(counts))
    assert_close(result, reference.gemm(in_fp8(x), values) * used[..., None])


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("tokens", [9, 300])
def test_moe(gk, data, tokens, dtype):
    (gate_up, first), (down, second) = (
        weight_in_fp8(gk, data, shape, "mxfp4") for shape in [(3, 448, 160), (3, 160, 224)]
    )
    x, routing = data.normal((tokens, 160), dtype), data.routing(tokens, 3, 2)
    bias = data.normal((3, 448))
    ids, weights = (part.cpu() for part in routing)
    expected = 0.0
    for expert in range(3):
        both = reference.gemm(in_fp8(x), first[expert], bias=bias[expert].cpu())
        inner = reference.swiglu(both[:, 0::2], both[:, 1::2]).to(dtype)
        share = (weights * (ids == expert)).sum(-1, keepdim=True)
        expected = expected + share * reference.gemm(in_fp8(inner), second[expert])
    options = {"interleaved": True, "gate_up_bias": bias}
    result = gk.moe(x, gate_up, down, *routing, **options)
    assert_close(result, expected, MOE_TOLERANCE)
    plain = [replace(each, compute_dtype=None) for each in (gate_up, down)]
    assert_same_bits(gk.moe(x, *plain, *routing, compute_dtype=E4M3, **options), result)


def test_what_is_not_finite_stays_in_its_row_or_column(gk, data):
    weight, _ = weight_in_fp8(gk, data, (8, 256), "uint4", 32, F32)
    x = data.normal((4, 256))
    x[1, 3], weight.scale[5, 2] = torch.inf, torch.nan
    expected = torch.zeros(4, 8, dtype=torch.bool)
    expected[1], expected[:, 5] = True, True
    assert torch.equal(gk.linear(x, weight).isnan().cpu(), expected)


@pytest.mark.parametrize("m, n, k", [(0, 8, 32), (3, 0, 32), (3, 8, 0)])
def test_empty_axes(gk, data, m, n, k):
    weight = packed(gk, data, torch.zeros(n, k, dtype=torch.long), "int4")
    result = gk.linear(data.normal((m, k)), weight, compute_dtype=E4M3)
    assert result.shape == (m, n) and not result.any()


def test_the_gradient_is_that_of_the_unrounded_weight(gk, data):
    weight = packed_weights(gk, data, (48, 256), "nf4")
    x, gradient = data.normal((9, 256)).requires_grad_(), data.normal((9, 48))
    gk.linear(x, weight.operand, compute_dtype=E4M3).backward(gradient)
    assert_close(x.grad, expect(reference.gemm, gradient, weight.values.bfloat16().t()))


@pytest.mark.compile
def test_it_survives_pickling_and_compiling(gk, data):
    weight, x = (
        replace(gk.quantize_packed(data.normal((48, 256)), "int4"), compute_dtype=E4M3),
        data.normal((9, 256)),
    )
    expected = gk.linear(x, weight)
    assert not torch.equal(expected, gk.linear(x, replace(weight, compute_dtype=None)))
    assert_same_bits(gk.linear(x, pickle.loads(pickle.dumps(weight)).to(x.device)), expected)
    assert_same_bits(torch.compile(gk.linear, fullgraph=True)(x, weight), expected)


@pytest.mark.gpu
@every_format
def test_no_weights_are_written_to_memory(gk, data, format):
    weight = packed_weights(gk, data, (2880, 2880), format).operand
    x = data.normal((2048, 2880))
    assert peak_bytes(gk.linear, x, weight, compute_dtype=E4M3) < 1.7 * x.nbytes


@pytest.mark.parametrize("layout", [{}, {"layout": "transposed"}], ids=["along K", "along N"])
def test_a_stack_keeps_the_type_that_all_its_experts_have(gk, data, layout):
    plain = packed_weights(gk, data, (8, 64), "int4", **layout).operand
    in_fp8 = replace(plain, compute_dtype=E4M3)
    assert gk.stack_experts([in_fp8, in_fp8]).compute_dtype == E4M3
    with pytest.raises(ValueError, match=r"must be like experts\[0\].*multiplied in FP8"):
        gk.stack_experts([in_fp8, plain])


def test_refusals(gk, data):
    weight, x = packed_weights(gk, data, (8, 64), "int4").operand, data.normal((3, 64))
    with pytest.raises(TypeError, match=r"x has dtype float32.*must be float16 or bfloat16"):
        gk.linear(x.float(), weight, compute_dtype=E4M3)
    with pytest.raises(TypeError, match=r"compute_dtype is torch\.int8, but must be"):
        replace(weight, compute_dtype=torch.int8)
    for options in ({"block": (1, 1)}, {"layout": "transposed"}):
        awkward = packed_weights(gk, data, (8, 64), "int4", **options).operand
        with pytest.raises(
            ValueError, match="weight must be packed along K, with a scale for each 16"
        ):
            gk.linear(x, awkward, compute_dtype=E4M3)
