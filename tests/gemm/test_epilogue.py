"""What `gemm` does after the sum: alpha, c, bias, the activation and the output's type."""

import pytest
import torch

from ..support import reference
from ..support.checks import assert_close, assert_exact, assert_gaps_untouched, check_gemm, expect
from ..support.data import BF16, F32, FLOATS
from ..support.reference import E4M3, E5M2

N, K = 264, 1024
ACTIVATIONS = ["relu", "relu2", "gelu", "gelu_tanh", "silu"]
OUTPUT_TYPES = [*FLOATS, E4M3, E5M2]


@pytest.fixture(params=[6, 150])
def m(request):
    """Few rows and many get different kernels."""
    return request.param


@pytest.fixture(params=[E4M3, BF16], ids=str)
def exact_operands(request, data, m):
    return data.exact((m, K), dtype=request.param), data.exact((N, K), (128, 128), request.param)


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
@pytest.mark.parametrize("out_dtype", FLOATS, ids=str)
@pytest.mark.parametrize("dtype", [E4M3, BF16], ids=str)
def test_everything_at_once(gk, data, m, activation, out_dtype, dtype):
    a, b = data.operand((m, K), dtype=dtype), data.weight((N, K), dtype=dtype)
    terms = {"bias": data.normal([N]), "c": data.normal((m, N), out_dtype)}
    check_gemm(gk, data, a, b, out_dtype, activation=activation, alpha=0.7, beta=-0.3, **terms)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", [E4M3, BF16, F32], ids=str)
def test_each_activation_over_its_whole_range(gk, data, activation, dtype):
    """Close enough to tell the two GELUs apart."""
    points = torch.cat([torch.linspace(-12, 12, 250), torch.tensor([-1e30, -200, 0, 200, 1e30, 1])])
    a, b = data.exact((3, 128), dtype=dtype), data.exact((256, 128), dtype=dtype)
    result = gk.gemm(a, b, alpha=0.0, bias=data.put(points), activation=activation, out_dtype=F32)
    expected = reference.ACTIVATIONS[activation](points.double()).expand(3, -1)
    expected = expected.where(expected < torch.finfo(F32).max, torch.inf)
    torch.testing.assert_close(result.cpu().double(), expected, rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_nan_passes_through_each_activation(gk, data, exact_operands, activation):
    bias = data.integers([N])
    bias[5] = torch.nan
    is_nan = gk.gemm(*exact_operands, bias=bias, activation=activation).isnan().cpu()
    assert is_nan[:, 5].all() and is_nan.sum() == len(is_nan)


@pytest.mark.parametrize("out_dtype", OUTPUT_TYPES, ids=str)
def test_the_result_is_rounded_once(gk, data, m, exact_operands, out_dtype):
    options = {"bias": data.integers([N]), "c": data.integers((m, N)), "alpha": 0.25, "beta": 2.0}
    result = gk.gemm(*exact_operands, out_dtype=out_dtype, **options)
    assert result.dtype == out_dtype
    assert_exact(result, expect(reference.gemm, *exact_operands, **options))


@pytest.mark.parametrize("out_dtype", [E4M3, E5M2], ids=str)
def test_fp8_output_saturates(gk, data, exact_operands, out_dtype):
    out = check_gemm(gk, data, *exact_operands, out_dtype, compare=assert_exact, alpha=1024.0)
    largest = torch.finfo(out_dtype).max
    assert (out.cpu().float().min(), out.cpu().float().max()) == (-largest, largest)


@pytest.mark.parametrize("term_type", FLOATS, ids=str)
@pytest.mark.parametrize("term", ["bias", "c"])
def test_bias_and_c_keep_their_precision(gk, data, m, exact_operands, term, term_type):
    value = data.normal([N] if term == "bias" else (m, N), term_type)
    result = gk.gemm(*exact_operands, alpha=2.0**-10, out_dtype=F32, **{term: value})
    expected = expect(reference.gemm, *exact_operands, alpha=2.0**-10, **{term: value})
    assert_close(result, expected, 1e-6)


@pytest.mark.parametrize("out_dtype", FLOATS, ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "transposed", "misaligned"])
@pytest.mark.parametrize("beta", [-2.0, 1.0])
def test_c_may_be_out(gk, data, m, exact_operands, out_dtype, layout, beta):
    c = data.put(data.integers((m, N), out_dtype), layout)
    expected = expect(reference.gemm, *exact_operands, c=c, beta=beta)
    assert gk.gemm(*exact_operands, c=c, out=c, beta=beta) is c
    assert_exact(c, expected)
    assert_gaps_untouched(c)


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", [E4M3, BF16], ids=str)
@pytest.mark.parametrize("alpha", [1.0, 0.5])
def test_adding_in_place_keeps_subnormal_values(gk, data, dtype, alpha):
    """Some runs of rows add nothing, some subnormal sums, and the others far more."""
    factors = torch.tensor([0.0, 2.0**-70, 1.0]).repeat_interleave(128)[:, None]
    a, b = torch.randint(1, 4, (384, 128)).float(), torch.randint(1, 4, (256, 128)).float()
    c = torch.randint(-99, 99, (384, 256)) * 2.0**-140
    if dtype == E4M3:
        a, b = (a.to(dtype), factors), (b.to(dtype), torch.tensor([2.0**-70]))
    else:  # tensor cores make no subnormal sums of these
        a, b = (a * factors.floor()).to(dtype), b.to(dtype)
    out = data.put(c)
    gk.gemm(data.put(a), data.put(b), c=out, out=out, alpha=alpha)
    assert_exact(out, reference.gemm(a, b, c=c, alpha=alpha))


def test_c_is_not_read_when_beta_is_zero(gk, data, m, exact_operands):
    check_gemm(gk, data, *exact_operands, compare=assert_exact, c=data.nans((m, N), BF16), beta=0.0)
