"""A global scale multiplies a product's fp32 sums, so it takes no weight out of fp16's range."""

from dataclasses import replace

import pytest
import torch

from ..support import reference
from ..support.checks import MOE_TOLERANCE, assert_close, assert_exact
from ..support.data import BF16, F16, F32, FLOATS
from ..support.formats import Known, packed, packed_weights, random_codes
from ..support.reference import E4M3

few_and_many_rows = pytest.mark.parametrize("m", [5, 300])
both_types = pytest.mark.parametrize("dtype", [BF16, F16], ids=str)


def nvfp4(gk, data, shape, global_shape, size=None):
    """With scales over e4m3's range, as checkpoints have them. The values are float64."""
    codes, levels = random_codes(shape, "nvfp4")
    scale = (2 ** (8.8 * torch.rand(reference.scale_shape(shape, (1, 16))))).to(E4M3)
    factor = (0.5 + torch.rand(global_shape)) * (size or 1 / (400 * shape[-1] ** 0.5))
    spread = factor.view(*factor.shape, *[1] * (len(shape) - factor.dim()))
    values = reference.real((levels, scale)) * spread.double()
    return Known(packed(gk, data, codes, "nvfp4", scale=scale, global_scale=factor), values)


@pytest.mark.parametrize("global_shape", [(), (1,), (3,), (3, 1, 1), (3, 37), (3, 37, 1)], ids=str)
@pytest.mark.memcheck
def test_the_shapes_of_a_stacks_global_scale(gk, data, global_shape):
    stack = nvfp4(gk, data, (3, 37, 96), global_shape)
    assert_exact(gk.dequantize(stack.operand, F32), stack.values)
    for rows in (20, 400):
        x, ends = torch.randn(rows, 96).half(), [7, 7, rows]
        result = gk.grouped_gemm(data.put(x), stack.operand, data.indices(ends))
        assert_close(result, reference.grouped_gemm(x, stack.values, ends))


@few_and_many_rows
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("global_shape", [(), (136,), (136, 1)], ids=str)
def test_the_epilogue_follows_it(gk, data, global_shape, dtype, m):
    weight, x = nvfp4(gk, data, (136, 352), global_shape), torch.randn(m, 352).to(dtype)
    assert_close(gk.linear(data.put(x), weight.operand), reference.gemm(x, weight.values))
    bias, c = torch.randn(136), torch.randn(m, 136)
    options = {"alpha": 0.75, "beta": 2.0, "activation": "silu"}
    result = gk.gemm(data.put(x), weight.operand, bias=data.put(bias), c=data.put(c), **options)
    assert_close(result, reference.gemm(x, weight.values, bias=bias, c=c, **options))


@few_and_many_rows
@both_types
@pytest.mark.parametrize("format", ["int4", "nf4", "uint8", "e4m3"])
def test_other_formats_are_rounded_before_it(gk, data, format, dtype, m):
    weight, x = packed_weights(gk, data, (72, 160), format), torch.randn(m, 160).to(dtype)
    factor = 0.5 + torch.rand(72, 1)
    operand = replace(weight.operand, global_scale=data.put(factor))
    assert_exact(gk.dequantize(operand, F32), weight.values * factor)
    expected = reference.gemm(x, weight.values.to(dtype).double() * factor)
    assert_close(gk.linear(data.put(x), operand), expected)


@few_and_many_rows
@pytest.mark.parametrize(("size", "spread"), [(3e-11, 8e3), (3e2, 2e-4)], ids=str)
def test_fp16_meets_weights_beyond_its_range(gk, data, size, spread, m):
    weight = nvfp4(gk, data, (72, 160), (), size)
    x = (spread * torch.randn(m, 160)).half()
    assert_close(gk.gemm(data.put(x), weight.operand, out_dtype=F32), x.double() @ weight.values.T)

    x, gradient = data.put(x).requires_grad_(), (spread * torch.randn(m, 72) / 8).half()
    ours = torch.autograd.grad(gk.linear(x, weight.operand), x, data.put(gradient))[0]
    assert_close(ours, gradient.double() @ weight.values)


@pytest.mark.parametrize("tokens", [3, 400])
@both_types
@pytest.mark.parametrize("interleaved", [False, True])
def test_gate_and_up_have_global_scales_of_their_own(gk, data, interleaved, dtype, tokens):
    first, second = nvfp4(gk, data, (4, 192, 160), (4, 192)), nvfp4(gk, data, (4, 160, 96), (4,))
    x, (ids, weights) = torch.randn(tokens, 160).to(dtype), data.routing(tokens, 4, 2)
    result = gk.moe(
        data.put(x), first.operand, second.operand, ids, weights, interleaved=interleaved
    )
    layer = x, first.values, second.values, ids.cpu(), weights.cpu()
    assert_close(result, reference.moe(*layer, interleaved=interleaved), MOE_TOLERANCE)


def test_a_global_scale_is_refused_a_gradient(gk, data):
    weight, down = (nvfp4(gk, data, shape, ()).operand for shape in [(2, 64, 32), (2, 32, 32)])
    weight.global_scale.requires_grad_()
    first, x = replace(weight, data=weight.data[0], scale=weight.scale[0]), data.normal((3, 32))
    for result in (gk.linear(x, first), gk.moe(x, weight, down, *data.routing(3, 2, 1))):
        with pytest.raises(NotImplementedError, match="scales"):
            result.sum().backward()
