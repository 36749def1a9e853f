"""Softmax and the norms, forward and backward."""

import math

import pytest
import torch
import torch.nn.functional as F

from ..support.checks import assert_close, assert_gaps_untouched, assert_same_bits
from ..support.data import BF16, F16, F32
from .support import (
    F64,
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

SOFTMAXES = ["softmax", "log_softmax"]
NORMS = ["layer_norm", "rms_norm", "group_norm", "batch_norm", "batch_norm in inference"]


def with_gradients(function, inputs, gradient, wanted=None):
    wanted = wanted or [True] * len(inputs)
    inputs = [x.detach().requires_grad_(wants) for x, wants in zip(inputs, wanted, strict=True)]
    result = function(*inputs)
    needy = [x for x in inputs if x.requires_grad]
    return result.detach(), *torch.autograd.grad(result, needy, gradient)


def check_softmax(gk, name, x, dim, gradient):
    y, of_x = with_gradients(lambda x: getattr(gk.tensor, name)(x, dim), [x], gradient)
    assert y.dtype == of_x.dtype == x.dtype
    assert_matches(y, getattr(torch, name)(exact(x), dim), float(name != "softmax"))
    # As in torch, the gradient starts from the rounded result.
    backward = getattr(torch, f"_{name}_backward_data")
    assert_matches(of_x, backward(exact(gradient), exact(y), dim, F64))
    return y


@pytest.mark.memcheck
@pytest.mark.parametrize("name", SOFTMAXES)
def test_drawn_softmax(gk, data, name):
    for rng in draws(30, name):
        shape, dtype = drawn_shape(rng), rng.choice(REALS)
        x, gradient = (laid_out(data, rng, values(shape, dtype)) for _ in range(2))
        dim = rng.randrange(-1, max(1, len(shape)))
        y, out = check_softmax(gk, name, x, dim, gradient), blank(data, rng, x)
        assert getattr(gk.tensor, name)(x, dim, out=out) is out
        assert_matches(out, getattr(torch, name)(exact(x), dim))
        assert_gaps_untouched(out)
        assert_same_bits(getattr(gk.tensor, name)(x, dim, out=x), y)


@pytest.mark.parametrize("line", SINGLE_AXIS_LINES)
@pytest.mark.parametrize("name", SOFTMAXES)
def test_each_tiling_of_softmax(gk, data, name, line):
    shape, (dim,) = LINES[line]
    x = data.normal(shape, F32)
    y = check_softmax(gk, name, x, dim, data.normal(shape, F32))
    assert_same_bits(getattr(gk.tensor, name)(x, dim, out=x), y)


@pytest.mark.parametrize("name", SOFTMAXES)
def test_softmax_of_nan_infinity_and_nothing(gk, data, name):
    specials = torch.tensor([1.5, 1e4, -1e4, math.inf, -math.inf, math.nan])
    for x in (torch.cartesian_prod(specials, specials, specials), torch.zeros(3, 0)):
        assert_matches(
            getattr(gk.tensor, name)(data.put(x), 1), getattr(torch, name)(x.double(), 1)
        )


def test_softmax_of_countless_empty_lines_takes_no_time(gk, data):
    assert gk.tensor.softmax(torch.empty((2**45, 0), device=data.device), 1).shape == (2**45, 0)


def test_softmax_into_a_wider_type(gk, data):
    x, gradient = data.normal((4, 50)), data.normal((4, 50), F32)
    y, of_x = with_gradients(lambda x: gk.tensor.softmax(x, 1, F32), [x], gradient)
    expected = with_gradients(lambda x: x.softmax(1), [exact(x)], exact(gradient))
    assert (y.dtype, of_x.dtype) == (F32, BF16)
    assert_matches(y, expected[0])
    assert_matches(of_x, expected[1])


def norm_case(name, shape):
    """The call as a function of a module, x and the affine tensors; and their count and shape."""
    last, channels = shape[max(1, len(shape) - 2) :], shape[1]
    mean, variance = values([channels], F32), 0.5 + torch.rand(channels)
    groups = math.gcd(channels, 6)

    def call(module, x, *affine, **options):
        function = getattr(module, name.split()[0])
        if name in ("layer_norm", "rms_norm"):
            return function(x, last, *affine, eps=0.01, **options)
        if name == "group_norm":
            return function(x, groups, *affine, eps=0.01, **options)
        if name == "batch_norm":
            return function(x, None, None, *affine, training=True, eps=0.01, **options)
        running = [t.to(x.device, F64 if x.dtype == F64 else F32) for t in (mean, variance)]
        return function(x, *running, *affine, eps=0.01, **options)

    return call, 1 if name == "rms_norm" else 2, last if name in NORMS[:2] else [channels]


def check_norm(gk, call, inputs, gradient, wanted=None):
    ours = with_gradients(lambda *t: call(gk.tensor, *t), inputs, gradient, wanted)
    theirs = with_gradients(lambda *t: call(F, *t), [*map(exact, inputs)], exact(gradient), wanted)
    for result, expected in zip(ours, theirs, strict=True):
        assert result.dtype == gradient.dtype
        assert_matches(
            result, expected, 4 * max(1, gradient.numel() / max(1, result.numel())) ** 0.5
        )


@pytest.mark.memcheck
@pytest.mark.parametrize("name", NORMS)
def test_drawn_norms(gk, data, name):
    for rng in draws(24, name):
        shape, dtype = drawn_shape(rng, 1500, least_rank=2), rng.choice(REALS)
        shape[0] += 1  # torch refuses lines of one element
        call, count, affine = norm_case(name, shape)
        shapes = [shape, *[affine] * rng.randint(0, count)]
        inputs = [laid_out(data, rng, values(each, dtype)) for each in shapes]
        wanted = [rng.random() < 0.7 for _ in inputs]
        wanted[0] |= not any(wanted)
        check_norm(gk, call, inputs, laid_out(data, rng, values(shape, dtype)), wanted)
        out = blank(data, rng, inputs[0])
        assert call(gk.tensor, *inputs, out=out) is out
        assert_matches(out, call(F, *map(exact, inputs)), 4)
        assert_gaps_untouched(out)


@pytest.mark.parametrize("shape", [(2, 40_000), (1500, 38), (5, 1500), (130, 2, 260)], ids=str)
@pytest.mark.parametrize("name", NORMS)
def test_each_tiling_of_a_norm(gk, data, name, shape):
    call, count, affine = norm_case(name, shape)
    inputs = [data.normal(each, F32) for each in (shape, *[affine] * count)]
    check_norm(gk, call, inputs, data.normal(shape, F32))


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_a_norm_of_no_rows_has_gradients_of_zero(gk, data, name):
    call, count, affine = norm_case(name, (0, 8))
    inputs = [data.normal(each, F32) for each in ((0, 8), *[affine] * count)]
    check_norm(gk, call, inputs, data.normal((0, 8), F32))


def test_a_large_mean_costs_a_norm_little(gk, data):
    x, gradient = 300 + data.normal((4, 2000), F32), data.normal((4, 2000), F32)
    ours = with_gradients(lambda x: gk.tensor.layer_norm(x, [2000]), [x], gradient)
    theirs = with_gradients(lambda x: F.layer_norm(x, [2000]), [exact(x)], exact(gradient))
    for result, expected in zip(ours, theirs, strict=True):
        assert_close(result, expected, 5e-5)


@pytest.mark.parametrize("dtype", [F16, F32, F64], ids=str)
def test_the_default_eps_of_rms_norm(gk, data, dtype):
    x = data.normal((3, 40), dtype, 1e-3)
    expected = F.rms_norm(exact(x), [40], eps=torch.finfo(F64 if dtype == F64 else F32).eps)
    assert_matches(gk.tensor.rms_norm(x, [40]), expected)


def test_training_updates_the_running_statistics(gk, data):
    x = data.normal((6, 5, 7)).requires_grad_()
    running = data.normal([5], F32), data.put(torch.rand(5))
    expected = [*map(exact, running)]
    result = gk.tensor.batch_norm(x, *running, training=True, momentum=0.25)
    assert_matches(result, F.batch_norm(exact(x), *expected, training=True, momentum=0.25))
    for ours, theirs in zip(running, expected, strict=True):
        assert not ours.requires_grad
        assert_matches(ours, theirs)


@pytest.mark.parametrize("name", ["softmax", "layer_norm"])
def test_a_second_derivative_is_refused(gk, data, name):
    x = data.normal((3, 8), F32).requires_grad_()
    result = getattr(gk.tensor, name)(x, 1 if name == "softmax" else [8])
    (of_x,) = torch.autograd.grad(result, x, torch.ones_like(x), create_graph=True)
    with pytest.raises(NotImplementedError, match="first order"):
        of_x.sum().backward()


@pytest.mark.compile
def test_compiled_training_gives_the_eager_bits(gk, data):
    def step(x, weight, mean, variance):
        x = gk.tensor.batch_norm(x, mean, variance, weight, training=True)
        return gk.tensor.log_softmax(gk.tensor.group_norm(x, 2, weight, weight), 1)

    def results_of(function):
        running = data.put((torch.zeros(4), torch.ones(4)))
        return with_gradients(lambda *t: function(*t, *running), inputs, gradient), running

    inputs, gradient = (
        [data.normal((3, 4, 9), F32), data.normal([4], F32)],
        data.normal((3, 4, 9), F32),
    )
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    assert_same_bits(results_of(compiled), results_of(step))
