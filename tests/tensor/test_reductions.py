"""Reductions and scans."""

import math

import pytest
import torch

from ..support.checks import assert_gaps_untouched, assert_same_bits
from ..support.data import BF16, F32
from .support import (
    COMPUTABLE,
    F64,
    I64,
    LINES,
    REALS,
    SINGLE_AXIS_LINES,
    assert_matches,
    blank,
    drawn_shape,
    draws,
    exact,
    laid_out,
    values,
)

OF_ANY_TYPE = ["sum", "prod", "amax", "amin", "argmax", "argmin", "any", "all"]
REDUCTIONS = [*OF_ANY_TYPE, "mean", "var", "std", "norm", "logsumexp"]
SCANS = ["cumsum", "cumprod", "cummax", "cummin", "logcumsumexp"]

pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")


def reduced(name, x, dims, **options):
    """By torch, over one axis that holds all of `dims`."""
    kept = [axis for axis in range(x.dim()) if axis not in dims]
    length = math.prod(x.shape[axis] for axis in dims)
    lines = exact(x).permute([*kept, *sorted(dims)]).reshape(*[x.shape[a] for a in kept], length)
    if name.startswith("arg") and lines.dtype == torch.bool:
        lines = lines.int()
    function = torch.linalg.vector_norm if name == "norm" else getattr(torch, name)
    result = function(lines, dim=-1, **options)
    return result.bool() if name in ("any", "all") else result


def values_for(name, shape, dtype):
    x = values(shape, dtype)
    if "prod" in name and dtype.is_floating_point:  # exact in any order, and never out of range
        x = x.sign() + (x == 0)
        x.view(-1)[:: max(1, x.numel() // 7)] *= 2
    if name in ("any", "all"):  # so that both answers occur
        x = x * (torch.rand(shape) < (0.003 if name == "any" else 0.997))
    return x


def scale_of(name, length):
    return length**0.5 if "sum" in name and "log" not in name else 1.0


@pytest.mark.memcheck
@pytest.mark.parametrize("name", REDUCTIONS)
def test_drawn_reductions(gk, data, name):
    for rng in draws(24, name):
        shape = drawn_shape(rng)
        dtype = rng.choice(COMPUTABLE if name in OF_ANY_TYPE else REALS)
        x = laid_out(data, rng, values_for(name, shape, dtype))
        dims = rng.sample(range(len(shape)), rng.randint(min(1, len(shape)), len(shape)))
        function, given = getattr(gk.tensor, name), [d - rng.choice([0, len(shape)]) for d in dims]
        result, expected = function(x, dim=given), reduced(name, x, dims)
        assert result.dtype == (dtype if expected.is_floating_point() else expected.dtype)
        assert_matches(result, expected, scale_of(name, x.numel()))
        with_ones = function(x, dim=given, keepdim=True)
        assert list(with_ones.shape) == [1 if a in dims else n for a, n in enumerate(shape)]
        out = blank(data, rng, with_ones)
        assert function(x, dim=given, out=out) is out
        assert_matches(out, expected.view(out.shape), scale_of(name, x.numel()))
        assert_gaps_untouched(out)


@pytest.mark.parametrize("line", LINES)
@pytest.mark.parametrize("name", ["sum", "argmax", "var", "logsumexp"])
def test_each_tiling_of_a_reduction(gk, data, name, line):
    shape, dims = LINES[line]
    for dtype in (BF16, F32, I64 if name in OF_ANY_TYPE else F64):
        x = data.put(values(shape, dtype))
        result = getattr(gk.tensor, name)(x, dims)
        assert_matches(result, reduced(name, x, dims), scale_of(name, x.numel() / result.numel()))


def check_scan(gk, name, x, dim, **options):
    result, expected = (
        getattr(gk.tensor, name)(x, dim, **options),
        getattr(torch, name)(exact(x), dim),
    )
    if name in ("cummax", "cummin"):
        assert_matches(result[1], expected[1])
        result, expected = result[0], expected[0]
    assert_matches(result, expected, scale_of(name, x.shape[dim] if x.dim() else 1))
    return result


@pytest.mark.memcheck
@pytest.mark.parametrize("name", SCANS)
def test_drawn_scans(gk, data, name):
    for rng in draws(30, name):
        shape, dtype = drawn_shape(rng), rng.choice(REALS if "log" in name else COMPUTABLE)
        x = laid_out(data, rng, values_for(name, shape, dtype))
        dim = rng.randrange(-1, max(1, len(shape)))
        out = blank(data, rng, check_scan(gk, name, x, dim))
        outs = (out, blank(data, rng, x.long())) if name in ("cummax", "cummin") else out
        assert check_scan(gk, name, x, dim, out=outs) is out
        assert_gaps_untouched(out)


@pytest.mark.parametrize("line", SINGLE_AXIS_LINES)
@pytest.mark.parametrize("name", ["cumsum", "cummin", "logcumsumexp"])
def test_each_tiling_of_a_scan(gk, data, name, line):
    shape, (dim,) = LINES[line]
    for dtype in (F32, F64 if "log" in name else torch.int8):
        check_scan(gk, name, data.put(values(shape, dtype)), dim)


def test_a_split_scan_in_place(gk, data):
    x = data.put(values((50_000,), I64))
    expected = exact(x).cumsum(0)
    assert_matches(gk.tensor.cumsum(x, 0, out=x), expected)


def special_lines():
    specials = torch.tensor([1.5, 0, -2, math.inf, -math.inf, math.nan])
    return torch.cartesian_prod(specials, specials, specials)


@pytest.mark.parametrize("name", REDUCTIONS + SCANS)
def test_nan_and_infinity(gk, data, name):
    for x, dim in (data.put(special_lines()), 1), (data.put(special_lines().T), 0):
        if name in SCANS:
            check_scan(gk, name, x, dim)
        else:
            assert_matches(getattr(gk.tensor, name)(x, dim=dim), reduced(name, x, [dim]))


@pytest.mark.parametrize("name", REDUCTIONS + SCANS)
def test_empty_inputs(gk, data, name):
    function, x = getattr(gk.tensor, name), data.normal((3, 0), F32)
    if name in SCANS:
        check_scan(gk, name, x, 1)
        return
    assert function(x, dim=0).shape == (0,)
    if name in ("amax", "amin", "argmax", "argmin"):
        with pytest.raises(ValueError, match="no result for an empty axis"):
            function(x, dim=1)
    else:
        assert_matches(function(x, dim=1), reduced(name, x, [1]))


@pytest.mark.parametrize("p", [0, 1, 2, 3, 0.5, -1, math.inf, -math.inf])
def test_norms_of_each_order(gk, data, p):
    for dtype in (F32, F64):
        x = data.put(values((5, 300), dtype))
        x[0, :7] = 0
        assert_matches(gk.tensor.norm(x, p, 1), reduced("norm", x, [1], ord=p))


@pytest.mark.parametrize("correction", [0, 1, 2.5, 3000])
def test_a_large_mean_costs_a_variance_little(gk, data, correction):
    x = data.put(1000 + values((4, 3000), F32))
    result = gk.tensor.var(x, 1, correction=correction)
    assert_matches(result, exact(x).var(1, correction=correction), scale=25)


def test_a_sum_may_be_wider_than_its_terms(gk, data):
    x = data.normal((4, 999))
    result = gk.tensor.sum(x, dtype=F32)
    assert result.dtype == F32
    assert_matches(result, exact(x).sum(), 64)


def test_an_expanded_input(gk, data):
    x = data.normal((1, 40, 1), F32).expand(6, 40, 9)
    assert_matches(gk.tensor.sum(x, (0, 1)), exact(x).sum((0, 1)), 16)
    assert_matches(gk.tensor.argmax(x), exact(x).argmax())


@pytest.mark.parametrize("name", ["sum", "var", "cumsum", "softmax"])
@pytest.mark.parametrize("length", [300, 40_000])
def test_batch_invariance(gk, data, name, length):
    function, x = getattr(gk.tensor, name), data.normal((5, length), F32)
    together = function(data.put(x, "transposed"), 1, batch_invariant=True)
    assert_same_bits(function(x[3:4], 1, batch_invariant=True), together[3:4])
