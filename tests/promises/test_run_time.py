"""Repeatability, threads, streams, graphs and settings, for every kind of call."""

import re
import resource
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ..support.calls import hold_the_stream, offered
from ..support.checks import assert_exact, assert_same_bits, check_gemm, check_moe, tensors_in
from ..support.data import BF16, Data

CALLS = offered("CALLS")
every_call = pytest.mark.parametrize("name", CALLS)


@every_call
def test_the_same_call_gives_the_same_bits(gk, data, name):
    call = CALLS[name](gk, data)
    results = [call() for _ in range(20 if data.device == "cuda" else 3)]
    assert_same_bits(results, [results[0]] * len(results))


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 64, 512])
def test_a_split_sum_gives_the_same_bits_2000_times(gk, data, m):
    a, b = data.operand((m, 7168)), data.big_weight((576, 7168))
    first = gk.gemm(a, b, out_dtype=torch.float32)
    batch = data.nans((100, *first.shape), first.dtype)
    for _ in range(20):
        for out in batch:
            gk.gemm(a, b, out=out)
        assert_same_bits(batch, first.expand_as(batch))


@every_call
def test_threads_at_once(gk, data, name):
    calls = [CALLS[name](gk, data) for _ in range(3)]
    expected = [[call()] * 3 for call in calls]

    def repeat(call):
        return [call() for _ in range(3)]

    with ThreadPoolExecutor(len(calls)) as pool:
        assert_same_bits(list(pool.map(repeat, calls)), expected)


@every_call
def test_inference_mode(gk, data, name):
    call = CALLS[name](gk, data)
    with torch.inference_mode():
        result = call()
    assert_same_bits(result, call())


@pytest.mark.parametrize("name", [n for n in CALLS if n not in offered("DIFFERENTIABLE")])
def test_a_gradient_is_refused_rather_than_lost(gk, data, name):
    call = CALLS[name](gk, data)
    expected = call()
    needy = next(t for t in call.tensors if t.is_floating_point() and t.element_size() > 1)
    needy.requires_grad_()
    if name in offered("WRITING_CACHES"):
        with pytest.raises(NotImplementedError, match="a cache passes no gradient"):
            call()
        return
    result = tensors_in(call())
    assert_same_bits([tensor.detach() for tensor in result], expected)
    refusal = "backward|gradient" if result[-1].is_floating_point() else "does not require grad"
    with pytest.raises(RuntimeError, match=refusal):
        result[-1].sum().backward()


@pytest.mark.gpu
@every_call
def test_a_graph_follows_its_inputs(gk, data, name):
    """No warm-up comes before the capture. Offsets and routing change along with the rest."""
    call = CALLS[name](gk, data)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    for _ in range(3):
        other = CALLS[name](gk, data)
        call.load(other)
        graph.replay()
        assert_same_bits(result, other())


@pytest.mark.gpu
@every_call
def test_a_call_follows_the_current_stream(gk, data, name):
    call, other = CALLS[name](gk, data), CALLS[name](gk, data)
    expected = other()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        hold_the_stream(5)
        call.load(other)  # work on any other stream would still see the old values
        result = call()
    torch.cuda.synchronize()
    assert_same_bits(result, expected)


@pytest.mark.gpu
@every_call
def test_two_streams_at_once(gk, data, name):
    calls = [CALLS[name](gk, data) for _ in range(2)]
    expected = [call() for call in calls]
    streams = [torch.cuda.Stream() for _ in calls]
    hold_the_stream(5)
    results = []
    for stream in streams:
        stream.wait_stream(torch.cuda.current_stream())
    for _ in range(8):
        for stream, call in zip(streams, calls, strict=True):
            with torch.cuda.stream(stream):
                results.append(call())
    torch.cuda.synchronize()
    assert_same_bits(results, expected * 8)


@pytest.mark.gpu
def test_no_call_waits_for_the_gpu(gk, data):
    calls = {name: make(gk, data) for name, make in CALLS.items()}
    for call in calls.values():
        call()  # loading a kernel, or a new block for the allocator, may wait
    hold_the_stream(300)
    held = torch.cuda.current_stream().record_event()
    for name, call in calls.items():
        call()
        assert not held.query(), f"{name} waited"


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_device_that_is_not_current(gk, device):
    for make in CALLS.values():
        there, here = make(gk, Data("cuda:1")), make(gk, Data("cuda:0"))
        here.load(there)
        result = there()
        assert torch.cuda.current_device() == 0
        assert all(tensor.device.index == 1 for tensor in tensors_in(result))
        assert_same_bits(result, here())


def test_a_new_shape_starts_no_compiler(gk, data):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    check_gemm(gk, data, data.operand((43, 1104)), data.weight((1000, 1104)))
    assert resource.getrusage(resource.RUSAGE_CHILDREN) == before


@pytest.mark.parametrize("max_sms", [1, 2, 7, 100, 10_000])
@pytest.mark.parametrize("m", [3, 64, 300])
def test_a_cap_on_sms_keeps_products_right(gk, data, max_sms, m):
    a, b = data.exact((m, 2048)), data.exact((392, 2048), (128, 128))
    with gk.configure(max_sms=max_sms):
        check_gemm(gk, data, a, b, compare=assert_exact)
        check_moe(gk, *data.layer(m, 256, 128, experts=8, top_k=2))


@pytest.mark.gpu
def test_a_cap_on_sms_changes_the_plan_until_it_is_lifted(gk, data):
    a, b = data.operand((512, 2048)), data.big_weight((4096, 2048))
    free = gk.plan(a, b)
    with gk.configure(max_sms=8):
        capped = gk.plan(a, b)
        with gk.configure(dependent_launch=True):
            assert gk.plan(a, b) == capped
    assert 0 < int(re.search(r"blocks=(\d+)", capped)[1]) <= 8
    assert capped != free and gk.plan(a, b) == free

    with gk.configure(max_sms=None):
        gk.configure(max_sms=8)
        assert gk.plan(a, b) == capped
    assert gk.plan(a, b) == free


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, BF16], ids=str)
def test_a_plan_is_a_line_of_text_and_writes_nothing(gk, data, dtype):
    a, b = data.operand((5, 256), dtype=dtype), data.weight((128, 256), dtype=dtype)
    out = data.nans((5, 128), BF16)
    plan = gk.plan(a, b, out=out)
    assert isinstance(plan, str) and len(plan.splitlines()) == 1
    assert out.isnan().all()
