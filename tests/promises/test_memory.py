"""Tensors past 2^31 elements, and how much memory a call takes."""

import itertools

import pytest
import torch
from torch.utils._pytree import tree_map

from ..support import reference
from ..support.checks import (
    MOE_TOLERANCE,
    assert_close,
    assert_exact,
    assert_same_bits,
    expect,
    tensors_in,
)
from ..support.data import BF16, F32
from ..support.reference import E4M3

PAST_INT32 = 2**31 + 4096
ENDS = [*range(64), *range(-64, 0)]


def rows_of(operand, rows):
    values, scale = operand
    return values.view(torch.uint8)[rows].view(values.dtype), scale[rows]


def far_apart(tensor):
    """A copy whose last row starts past element 2^31. On the CPU, the gaps take no memory."""
    stride = -(-PAST_INT32 // (len(tensor) - 1) // 16) * 16
    strides = (stride, *tensor.stride()[1:])
    return torch.empty_strided(
        tensor.shape, strides, dtype=tensor.dtype, device=tensor.device
    ).copy_(tensor)


@pytest.mark.huge
@pytest.mark.raw_memory
def test_strides_past_int32(gk, data):
    a, b = data.exact((3, 256)), data.exact((5, 256))
    expected = expect(reference.gemm, a, b)
    assert_exact(gk.gemm((far_apart(a[0]), a[1]), b), expected)
    assert_exact(gk.gemm(a, (far_apart(b[0]), b[1])), expected)
    assert_exact(gk.gemm(a, b, out=far_apart(data.nans((3, 5), E4M3))), expected)
    assert_exact(gk.dequantize((far_apart(a[0]), a[1])), expect(reference.real, a))
    stack = data.exact((2, 5, 256))
    result = gk.grouped_gemm(a, (far_apart(stack[0]), stack[1]), data.indices([1, 3]))
    assert_exact(result, expect(reference.grouped_gemm, a, stack, [1, 3]))


@pytest.mark.gpu
@pytest.mark.huge
def test_an_operand_past_int32(gk, data):
    x = torch.randn(300_100, 7168, dtype=BF16, device=data.device)
    tall = gk.quantize(x)
    ends = rows_of(tall, ENDS)
    assert_same_bits(ends, reference.quantize(x[ENDS]))
    del x
    assert_exact(gk.dequantize(tall)[ENDS], reference.real(ends).float())
    small = data.weight((16, 7168), (1, 128))
    expected = reference.gemm(ends, small)
    assert_close(gk.gemm(tall, small)[ENDS], expected)
    assert_close(gk.gemm(small, tall)[:, ENDS], expected.t())
    stack = tuple(part.expand(2, -1, -1) for part in small)
    assert_close(gk.grouped_gemm(tall, stack, data.indices([300_000, 300_100]))[ENDS], expected)


@pytest.mark.gpu
@pytest.mark.huge
@pytest.mark.parametrize("dtype", [E4M3, BF16], ids=str)
def test_a_result_past_int32(gk, data, dtype):
    a, b = data.operand((65536, 128), dtype=dtype), data.weight((34816, 128), dtype=dtype)
    ends = a[ENDS] if dtype == BF16 else rows_of(a, ENDS)
    assert_close(gk.gemm(a, b, activation="silu")[ENDS], reference.gemm(ends, b, activation="silu"))


@pytest.mark.gpu
@pytest.mark.huge
@pytest.mark.parametrize(
    ("tokens", "top_k", "hidden", "inner"),
    [(40_000, 8, 7168, 128), (65536, 1, 128, 34816 // 2), (65536, 1, 128, 34816)],
)
def test_a_layer_past_int32(gk, data, tokens, top_k, hidden, inner):
    x = torch.randn(tokens, hidden, dtype=BF16, device=data.device)
    experts = data.big_weight((8, 2 * inner, hidden)), data.big_weight((8, hidden, inner))
    ids, weights = data.routing(tokens, 8, top_k)
    ids[-1, 0] = 7  # the last token is also the last in the experts' order
    result = gk.moe(x, *experts, ids, weights)
    assert result.isfinite().all()
    expected = reference.moe(x[ENDS], *experts, ids[ENDS], weights[ENDS])
    assert_close(result[ENDS], expected, MOE_TOLERANCE)


def peak_bytes_on_the_cpu(function, *arguments, **options):
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        function(*arguments, **options)
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def peak_bytes(function, *arguments, **options):
    if not tensors_in(arguments)[0].is_cuda:
        return peak_bytes_on_the_cpu(function, *arguments, **options)
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    function(*arguments, **options)
    return torch.cuda.max_memory_allocated() - held


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "k"), [(576, 7168), (2880, 2880), (50257, 768), (4096, 704)])
@pytest.mark.parametrize("block", [(128, 128), (1, None), (None, None)], ids=str)
def test_a_checkpoints_weights_are_not_copied(gk, data, n, k, block):
    values, scale = data.big_weight((n, k), block)
    for scale_type in (F32, BF16):
        assert (
            peak_bytes(gk.linear, data.normal((4, k)), (values, scale.to(scale_type))) < n * k / 4
        )


@pytest.mark.gpu
@pytest.mark.parametrize(
    "stored", ["fp8", "fp8, interleaved", "fp8, as in gpt-oss", "bf16", "bf16, as in gpt-oss"]
)
@pytest.mark.parametrize(("hidden", "inner"), [(2880, 2880), (2048, 96)])
def test_a_checkpoints_experts_are_not_copied(gk, data, stored, hidden, inner):
    experts = [data.big_weight((4, *shape)) for shape in ((2 * inner, hidden), (hidden, inner))]
    if stored.startswith("bf16"):
        experts = [gk.dequantize(expert) for expert in experts]
    if stored.endswith("gpt-oss"):
        experts = tree_map(lambda part: part.mT.contiguous().mT, experts)
    layer = data.normal((2, hidden)), *experts, *data.routing(2, 4, 2)
    assert peak_bytes(gk.moe, *layer, interleaved="," in stored) < 4 * hidden * inner / 2


@pytest.mark.gpu
def test_scratch_grows_with_slots_and_not_with_experts(gk, data):
    def peak(tokens, experts):
        weights = [data.big_weight((experts, *shape)) for shape in ((256, 256), (256, 128))]
        return peak_bytes(
            gk.moe, data.normal((tokens, 256)), *weights, *data.routing(tokens, experts, 8)
        )

    base = peak(8192, 8)
    assert peak(81_920, 8) <= 11 * base
    assert peak(8192, 512) <= 1.1 * base
