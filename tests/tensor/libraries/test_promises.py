"""The rules for every call, which tests/promises cannot reach on a back end without these calls."""

import re

import pytest
import torch

from benchmarks import libraries as benchmark

from ...promises.test_compile import OpRecorder
from ...support.calls import Call
from ...support.checks import assert_same_bits, tensors_in
from ...support.data import F32, Data
from ..calls import CUDA_ONLY_OPS


def calls(gk, data):
    t = gk.tensor
    x, weight = data.normal((2, 4, 9), F32), data.normal((6, 4, 3), F32)
    a = data.put(torch.eye(5) + 0.1)

    def convolve(x, weight):
        y = t.conv1d(x, weight)
        return y, t.conv1d_input(x.shape, weight, y), t.conv1d_weight(x, weight.shape, y)

    return {
        "convolve": Call(convolve, (x, weight)),
        "pool": Call(lambda x: t.max_pool1d(x, 2), (x,)),
        "cholesky": Call(lambda a: t.cholesky_solve(a, t.cholesky_ex(a)[0]), (a,)),
        "lu": Call(lambda a: t.lu_solve(*t.lu_factor_ex(a)[:2], a), (a,)),
        "qr": Call(lambda x: t.ormqr(*t.geqrf(x), x), (x,)),
        "svd": Call(t.svd_ex, (x,)),
        "eigh": Call(t.eigh_ex, (a,)),
        "fft": Call(lambda x: t.irfft(t.rfft(x, dim=1), dim=1), (x,)),
        "fft into": Call(
            lambda x: t.fft(x, out=torch.empty_like(x, dtype=torch.cfloat)).real, (x,)
        ),
        "random": Call(lambda x: x + t.normal(0, 1, x.shape, seed=3, device=x.device), (x,)),
    }


LIBRARIES = {
    **dict.fromkeys(["convolve", "pool"], "cuDNN"),
    **dict.fromkeys(["cholesky", "lu", "qr", "svd", "eigh"], "cuSOLVER"),
    **dict.fromkeys(["fft", "fft into"], "cuFFT"),
    "random": "cuRAND",
}


@pytest.mark.parametrize("name", LIBRARIES)
def test_the_cpu_is_refused(gk, name):
    with pytest.raises(NotImplementedError, match=LIBRARIES[name] + ".*use CUDA tensors"):
        calls(gk, Data("cpu"))[name]()


@pytest.mark.cuda_only
@pytest.mark.raw_memory
@pytest.mark.parametrize("name", LIBRARIES)
def test_a_compiled_call_gives_the_eager_bits(gk, data, name):
    torch.compiler.reset()
    call = calls(gk, data)[name]
    compiled = torch.compile(call.function, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(*call.inputs), call())


@pytest.mark.cuda_only
@pytest.mark.raw_memory
def test_opcheck_of_every_op(gk, data):
    with OpRecorder() as recorder:
        for call in calls(gk, data).values():
            call()
    for op, args, kwargs in recorder.calls:
        torch.library.opcheck(op, args, kwargs)
    reached = {op._schema.name.partition("::")[2] for op, _, _ in recorder.calls}
    assert reached | {name.removesuffix("_out") + "_out" for name in reached} == set(CUDA_ONLY_OPS)


@pytest.mark.cuda_only
@pytest.mark.parametrize("name", sorted(LIBRARIES.keys() - {"random"}))
def test_a_backward_pass_raises(gk, data, name):
    call = calls(gk, data)[name]
    for each in call.inputs:
        each.requires_grad_()
    for result in tensors_in(call()):
        if result.is_floating_point():
            with pytest.raises(NotImplementedError):
                result.sum().backward(retain_graph=True)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["convolve", "pool", "fft"])
def test_a_graph_replays_it(gk, data, name):
    call, graph = calls(gk, data)[name], torch.cuda.CUDAGraph()
    call()
    with torch.cuda.graph(graph):
        result = call()
    call.load(calls(gk, data)[name])
    graph.replay()
    assert_same_bits(result, call())


@pytest.mark.cuda_only
def test_the_benchmark_runs_and_agrees_with_torch(gk, device):
    rows = list(benchmark.rows(gk, device, 32, rounds=1))
    assert (
        rows
        and [each.failure for row in rows for each in row.outcomes.values() if each.failure] == []
    )


X, W, A = torch.zeros(2, 4, 9, 9), torch.zeros(6, 4, 3, 3), torch.zeros(3, 5, 5)
PIVOTS = torch.ones(3, 5, dtype=torch.int32)
BAD_CALLS = {
    "input has 3 axes": lambda t: t.conv2d(X[0], W),
    "weight has dtype": lambda t: t.conv2d(X, W.half()),
    "groups (2) divides": lambda t: t.conv2d(X, W, groups=2),
    "groups is 0": lambda t: t.conv2d(X, W, groups=0),
    "stride is 0": lambda t: t.conv2d(X, W, stride=(1, 0)),
    "stride is [1, 1, 1]": lambda t: t.conv2d(X, W, stride=(1, 1, 1)),
    "padding is -1": lambda t: t.conv2d(X, W, padding=-1),
    "padding is 'same'": lambda t: t.conv2d(X, W, padding="same"),
    "hold a window of 11": lambda t: t.conv2d(X, W, dilation=5),
    "bias has shape": lambda t: t.conv2d(X, W, torch.zeros(5)),
    "grad_output has shape": lambda t: t.conv2d_input(X.shape, W, X),
    "input_size is": lambda t: t.conv2d_input(X.shape, W, X, out=W),
    "out overlaps input": lambda t: t.conv2d(X, W[:4], padding=1, out=X),
    "at most half of the window": lambda t: t.max_pool2d(X, 3, padding=2),
    "(kernel_size) is 0": lambda t: t.avg_pool2d(X, 0),
    "must be [..., N, N]": lambda t: t.cholesky_ex(A[:, 1:]),
    "must be [..., M, N]": lambda t: t.svd_ex(A[0, 0]),
    "input has dtype": lambda t: t.geqrf(A.half()),
    "must be (LU, pivots, info)": lambda t: t.lu_factor_ex(A, out=A),
    "pivots has shape": lambda t: t.lu_solve(A, PIVOTS[:, 1:], A),
    "b has shape": lambda t: t.lu_solve(A, PIVOTS, A[:, 1:]),
    "must broadcast": lambda t: t.cholesky_solve(A[:2], A),
    "tau has shape": lambda t: t.ormqr(A, torch.zeros(3, 6), A),
    "UPLO is": lambda t: t.eigh_ex(A, "X"),
    "1 to 3 of input's 4 axes": lambda t: t.fftn(X),
    "at most once": lambda t: t.fftn(X, dim=(1, -3)),
    "norm is": lambda t: t.fft(X, norm="unit"),
    "must be positive": lambda t: t.irfft(X[..., :1]),
    "must be float32 or float64": lambda t: t.rfft(X.cfloat()),
    "out has shape": lambda t: t.rfft(X, out=X.cfloat()),
    "seed is -1": lambda t: t.uniform([3], seed=-1, device="cpu"),
    "std is -1": lambda t: t.normal(0, -1, [3], seed=0, device="cpu"),
    "out has dtype float64": lambda t: t.uniform([3], seed=0, dtype=torch.float64, device="cpu"),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_argument_is_named(gk, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        BAD_CALLS[message](gk.tensor)
