"""The rules for every call hold for these formats too: compilation, graphs and gradients."""

import pytest
import torch

from ..support.calls import hold_the_stream
from ..support.checks import assert_close, assert_same_bits
from ..support.data import F32
from ..support.formats import I8, integers, packed_weights
from .test_compile import OpRecorder, compiled, fresh_compiler  # noqa: F401


def four_bit_experts(gk, data):
    shapes = [(4, 128, 96), (4, 96, 64)]
    return [packed_weights(gk, data, shape, "uint4", shuffled=True).operand for shape in shapes]


def int8_experts(gk, data):
    shapes = [(4, 128, 96), (4, 96, 64)]
    return [integers(gk, data, shape, "int8", block=(1, None)).operand for shape in shapes]


def layers(gk, data):
    """Functions of `x` [9, 96] and some weights."""
    weight = packed_weights(gk, data, (41, 96), "uint4", layout="transposed", shuffled=True).operand
    int8 = integers(gk, data, (40, 96), "int8", block=(1, None)).operand
    routing, bias = data.routing(9, 4, 2), data.normal([41])
    nvfp4 = packed_weights(gk, data, (41, 96), "nvfp4", (1, 16)).operand
    mixed = [
        packed_weights(gk, data, shape, format).operand
        for shape, format in [((4, 128, 96), "nvfp4"), ((4, 96, 64), "uint8")]
    ]
    return {
        "nvfp4 linear": (gk.linear, nvfp4),
        "nvfp4 and 8-bit moe": (lambda x, *w: gk.moe(x, *w, *routing), *mixed),
        "4-bit linear": (lambda x, w: gk.linear(x, w, bias, activation="silu"), weight),
        "int8 linear": (gk.linear, int8),
        "4-bit moe": (lambda x, *w: gk.moe(x, *w, *routing), *four_bit_experts(gk, data)),
        "int8 moe": (lambda x, *w: gk.moe(x, *w, *routing), *int8_experts(gk, data)),
    }


def calls(gk, data):
    def operand(shape, format, layout="contiguous"):
        return integers(gk, data, shape, format, layout).operand

    offsets, stack = data.indices([2, 2, 5, 7]), four_bit_experts(gk, data)[0]
    return layers(gk, data) | {
        "int8": (lambda x, b: gk.gemm(gk.quantize(x, I8).data, b), operand((40, 96), "int8")),
        "scaled int8": (
            lambda x, b: gk.gemm(gk.quantize(x, I8, block=(1, None)), b, out_dtype=I8),
            operand((40, 96), "uint8"),
        ),
        "binary": (
            lambda x, b: gk.gemm(gk.pack(x.t() > 0, "binary").t(), b),
            operand((37, 96), "binary", "transposed"),
        ),
        "grouped int4": (
            lambda x, b: gk.grouped_gemm(gk.pack((4 * x).to(I8), "int4"), b, offsets),
            operand((4, 37, 96), "int4", "transposed"),
        ),
        "grouped 4-bit": (lambda x, b: gk.grouped_gemm(x, b, offsets), stack),
        "dequantize": (lambda x, q: x[0] * gk.dequantize(q), stack),
    }


LAYERS = [
    "4-bit linear",
    "int8 linear",
    "4-bit moe",
    "int8 moe",
    "nvfp4 linear",
    "nvfp4 and 8-bit moe",
]
CALLS = [*LAYERS, "int8", "scaled int8", "binary", "grouped int4", "grouped 4-bit", "dequantize"]


@pytest.mark.compile
@pytest.mark.parametrize("name", CALLS)
def test_a_compiled_call_gives_the_eager_bits(gk, data, name):
    (function, *weights), x = calls(gk, data)[name], data.normal((9, 96))
    assert_same_bits(compiled(function)(x, *weights), function(x, *weights))


@pytest.mark.parametrize("name", CALLS)
def test_the_fakes_describe_the_results(gk, data, name):
    def forms(results):
        results = results if isinstance(results, tuple) else [results]
        return [(result.shape, result.dtype) for result in results]

    function, *weights = calls(gk, data)[name]
    with OpRecorder() as recorder:
        function(data.normal((9, 96)), *weights)
    assert recorder.calls
    for op, arguments, _ in recorder.calls:
        on_meta = [value.to("meta") if torch.is_tensor(value) else value for value in arguments]
        assert forms(op(*on_meta)) == forms(op(*arguments))


@pytest.mark.compile
def test_one_graph_serves_every_token_count(gk, data):
    function, weight = compiled(gk.linear, "inductor"), layers(gk, data)["4-bit linear"][1]
    for turn, tokens in enumerate([5, 131]):
        x = data.normal((tokens, 96))
        torch._dynamo.mark_dynamic(x, 0)
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            assert_same_bits(function(x, weight), gk.linear(x, weight))


@pytest.mark.gpu
@pytest.mark.raw_memory
@pytest.mark.parametrize("name", CALLS)
def test_a_replayed_graph_sees_new_inputs(gk, data, name):
    (function, *weights), x = calls(gk, data)[name], data.normal((9, 96))
    function(x, *weights)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function(x, *weights)
    x.copy_(data.normal((9, 96)))
    graph.replay()
    assert_same_bits(result, function(x, *weights))


@pytest.mark.parametrize("name", LAYERS)
def test_x_gets_the_gradient_that_plain_weights_would_give(gk, data, name):
    function, *weights = layers(gk, data)[name]
    x = data.normal((9, 96)).requires_grad_()
    result = function(x, *weights)
    with torch.no_grad():
        assert_same_bits(result.detach(), function(x, *weights))
    gradient = data.normal(result.shape)
    expected = torch.autograd.grad(function(x, *map(gk.dequantize, weights)), x, gradient)[0]
    # The int8 layer recomputes its gate from a quantised x.
    tolerance = 2e-2 if name == "int8 moe" else None
    assert_close(torch.autograd.grad(result, x, gradient)[0], expected.double(), tolerance)


@pytest.mark.compile
@pytest.mark.parametrize("name", ["4-bit linear", "4-bit moe", "nvfp4 and 8-bit moe"])
def test_a_compiled_backward_pass(gk, data, name):
    (function, *weights), x = layers(gk, data)[name], data.normal((9, 96)).requires_grad_()
    ours, eager = (
        torch.autograd.grad(f(x, *weights).sum(), x) for f in (compiled(function), function)
    )
    assert_same_bits(ours, eager)


def test_a_scale_is_refused_a_gradient(gk, data):
    weight = packed_weights(gk, data, (40, 96), "nf4").operand
    weight.scale.requires_grad_()
    result = gk.linear(data.normal((9, 96), F32), weight)
    with pytest.raises(NotImplementedError, match="scales"):
        result.sum().backward()


@pytest.mark.gpu
@pytest.mark.raw_memory
@pytest.mark.parametrize("format", ["int8", "int4"])
def test_weights_that_the_kernel_before_wrote_are_used(gk, data, format):
    x, w = data.normal((9, 1024)), data.normal((512, 1024))
    a = gk.quantize(x, I8, block=(1, None))

    def multiply(floats, wait):
        values, scale = gk.quantize(floats, I8, block=(1, None))
        wait()
        return gk.gemm(
            a,
            (values, scale)
            if format == "int8"
            else gk.Packed(values.view(torch.uint8)[:, :512], format, scale),
        )

    stack = [w * turn for turn in (1, -2, 3)]
    expected = [multiply(floats, torch.cuda.synchronize) for floats in stack]
    hold_the_stream(5)
    assert_same_bits([multiply(floats, lambda: None) for floats in stack], expected)
