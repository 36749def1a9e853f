"""Comparisons with the float64 reference."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from . import reference
from .data import BF16, F16, F32, GAP, SMALL, bits

# Relative Frobenius errors. bf16's rounding alone gives 1.7e-3, and FP8 tensor cores 1.3e-4.
TOLERANCES = {BF16: 2.5e-3, F16: 4e-4, F32: 2e-4}
POSITIVE_TOLERANCE = 1e-3
MOE_TOLERANCE = 1e-2


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def expect(function, *arguments, **options):
    """Runs a function of the reference, on the CPU unless its inputs are large."""
    if all(tensor.numel() <= SMALL for tensor in tensors_in((arguments, options))):
        arguments, options = tree_map_only(torch.Tensor, torch.Tensor.cpu, (arguments, options))
    return function(*arguments, **options)


def assert_close(result, expected, tolerance=None):
    tolerance = tolerance or TOLERANCES[result.dtype]
    error = reference.relative_error(result, expected)
    assert error <= tolerance, f"relative error {error:.2e}, above {tolerance:.1e}"
    # A few wrong elements would vanish in the norm of a large result.
    room = 25 * tolerance * (expected.abs() + expected.double().square().mean().sqrt())
    _assert_none(
        ~((result.to(expected.device).double() - expected).abs() <= room), result, expected
    )


def assert_exact(result, expected):
    """`result` is `expected`, rounded once."""
    assert result.shape == expected.shape
    if result.dtype.itemsize == 1:
        expected = reference.saturate(expected.float(), result.dtype)
    rounded = expected.to(result.dtype).double()
    _assert_none(result.to(expected.device).double() != rounded, result, rounded)


def assert_same_bits(result, expected):
    for ours, theirs in zip(tensors_in(result), tensors_in(expected), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        _assert_none(bits(ours.to(theirs.device)) != bits(theirs), ours, theirs)


def _assert_none(wrong, result, expected):
    if wrong.any():
        places = wrong.nonzero()
        first, last = tuple(places[0].tolist()), tuple(places[-1].tolist())
        raise AssertionError(
            f"{len(places)} wrong in {tuple(wrong.shape)}, from {first} to {last}; "
            f"the first is {result[first].item()}, not {expected[first].item()}"
        )


def assert_untouched(tensor):
    """It still holds what `Data.nans` put there."""
    assert (
        tensor.cpu().clone(memory_format=torch.contiguous_format).view(torch.uint8) == GAP
    ).all(), "memory was written"


def assert_gaps_untouched(view):
    memory = torch.empty(0, dtype=torch.uint8, device=view.device).set_(view.untyped_storage())
    memory = memory.to("cpu", copy=True)
    if view.numel():
        elements = bits(memory.view(view.dtype))
        elements.as_strided(view.shape, view.stride(), view.storage_offset()).fill_(-1)
    assert_untouched(memory)


def values_of(operand):
    return operand if isinstance(operand, torch.Tensor) else operand[0]


def check_gemm(
    gk, data, a, b, out_dtype=BF16, *, compare=assert_close, layout="contiguous", **options
):
    """Multiplies into NaN, and compares with the reference."""
    out = data.nans((*values_of(a).shape[:-1], len(values_of(b))), out_dtype, layout)
    assert gk.gemm(a, b, out=out, **options) is out
    options.pop("batch_invariant", None)
    compare(out, expect(reference.gemm, a, b, **options))
    if layout != "contiguous":
        assert_gaps_untouched(out)
    return out


def check_moe(gk, *layer, activation="silu", gated=reference.swiglu, **options):
    result = gk.moe(*layer, activation=activation, **options)
    assert result.dtype == layer[0].dtype
    options.pop("batch_invariant", None)
    assert_close(result, expect(reference.moe, *layer, gated=gated, **options), MOE_TOLERANCE)
    return result


def our_kernels_of(run):
    return [name for name in kernels_of(run) if "gk::" in name]


def kernels_of(run):
    """The names of those that `run` launches."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    return [e.name for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]


def need_hopper(gk, data):
    probe = data.exact((1, 128))
    if gk.plan(probe, probe).startswith("portable"):
        pytest.skip("needs Hopper's kernels")
