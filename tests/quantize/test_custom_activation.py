"""Activations that the user writes. On CUDA they need the CuTe DSL, and skip without it."""

import ctypes
import functools
import importlib
import importlib.util
import math
import operator
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from ..promises.test_gradients import (
    PLAIN_LAYER,
    check_gradients,
    exact_moe,
    master_layer,
    with_ids,
)
from ..support.checks import assert_close, assert_same_bits, check_moe, expect
from ..support.data import BF16, F16, F32
from ..support.gates import GATES
from ..support.reference import E4M3, E5M2, swiglu
from .fused_checks import assert_quantizes, gated, halves

HAS_DSL = importlib.util.find_spec("cutlass") is not None
needs_dsl = pytest.mark.skipif(not HAS_DSL, reason="needs nvidia-cutlass-dsl")


@pytest.fixture(autouse=True)
def skip_cuda_without_the_dsl(request):
    if request.node.get_closest_marker("gpu") and not HAS_DSL:
        pytest.skip("needs nvidia-cutlass-dsl")


def module(gk, name):
    return importlib.import_module(f"{gk.__name__}._quantize.{name}")


def squared_relu(gate, up):
    """Not zero at zero, so that what lies outside a row would show in the last scale."""
    return F.relu(gate) ** 2 * up + 1


def arithmetic(g, u):
    sums = (1 - g) * (2 + u) - (-u) / (abs(g) + 1) + 3 / (u.square() + 1) + g**3 / 16
    return sums + torch.mul(g, u).sub(g.add(u)).div(4).neg() + (g.abs() + 1).reciprocal()


def choices(g, u):
    picked = torch.where((g > 0) & (u <= 1) | (g == u), g, 0.5 * u) + g.where(~(u >= g), u)
    bounded = torch.maximum(g, torch.zeros_like(g)) + torch.min(u, torch.full_like(u, 0.25))
    return picked + bounded + (g < u) * u.clip(max=1.0) + (g != u) * torch.ones_like(g)


def transcendental(g, u):
    positive = u.abs() + 0.5
    roots = positive.sqrt() + positive.rsqrt() + positive**1.5 + 2 ** g.tanh() + positive.log()
    return roots + positive.log1p() + (g / 4).exp() + (g / 4).expm1() + g.erf() + g.sin() * u.cos()


def named(g, u):
    gelus = F.gelu(g) + F.gelu(u, approximate="tanh")
    return gelus + F.leaky_relu(g, 0.2) + F.elu(u) + F.softplus(g) + F.mish(u) + F.sigmoid(g)


FUNCTIONS = {
    "gpt-oss": GATES["gpt-oss"][1],
    "gate alone": lambda g, u: g,
    **{f.__name__: f for f in (arithmetic, choices, transcendental, named)},
}


def check(gk, function, gate, up, **form):
    result = gk.quantize_gated(gate, up, activation=function, **form)
    assert_quantizes(result, expect(gated, function, gate, up), **form)
    return result


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_operation_agrees_with_torch_in_float64(gk, data, name):
    gate, up = halves(data, (9, 264), F32, "contiguous")
    up[:, ::7] = gate[:, ::7]
    check(gk, FUNCTIONS[name], gate, up)


def with_an_option(x, slope=0.3):
    return torch.where(x > 0, x, slope * x)


class Squared(torch.nn.Module):
    def forward(self, x):
        return F.relu(x) ** 2


class Product(torch.nn.Module):
    def forward(self, g, u):
        return g.tanh() * (u + 1)


class Shifted:
    def __call__(self, x, shift=0.5):
        return x + shift


OF_THE_GATE = {
    **{f.__name__: f for f in (F.elu, F.leaky_relu, F.softplus, F.gelu, F.silu, torch.tanh)},
    "an option": with_an_option,
    "partial": functools.partial(F.leaky_relu, negative_slope=0.2),
    "partial of a built-in": functools.partial(F.gelu, approximate="tanh"),
    "partial that leads": functools.partial(lambda slope, x: F.elu(x, slope), 0.5),
    "ELU": torch.nn.ELU(0.5),
    "Softplus": torch.nn.Softplus(2.0),
    "a module": Squared(),
    "a method": Squared().forward,
    "an object": Shifted(),
    "a wrapper": functools.wraps(with_an_option)(lambda *values: with_an_option(*values)),
}
OF_BOTH = {
    "torch.maximum": torch.maximum,
    "operator.add": operator.add,
    "a module of two": Product(),
    "a default for up": lambda gate, up=1.0: gate.sin() + up,
    "partial of two": functools.partial(lambda g, u, shift: g * (u + shift), shift=2.0),
    "any number": lambda *values: values[0] - values[1],
}


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.compile)])
@pytest.mark.parametrize("name", [*OF_THE_GATE, *OF_BOTH])
def test_a_function_of_one_value_is_multiplied_by_up(gk, data, name, compiled):
    function = (OF_THE_GATE | OF_BOTH)[name]
    meant = function if name in OF_BOTH else lambda gate, up: function(gate) * up

    def run(gate, up):
        return gk.quantize_gated(gate, up, activation=function)

    torch.compiler.reset()
    run = torch.compile(run, fullgraph=True, backend="eager") if compiled else run
    gate, up = halves(data, (9, 264), F32, "contiguous")
    assert_quantizes(run(gate, up), expect(gated, meant, gate, up))


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.compile)])
@pytest.mark.parametrize("name", ["elu", "Softplus"])
def test_moe_differentiates_a_function_of_one_value(gk, data, name, compiled):
    function, (ids, tensors) = OF_THE_GATE[name], master_layer(data, 20)
    exact = with_ids(exact_moe, ids, gated=lambda gate, up: function(gate) * up)
    ours = with_ids(gk.moe, ids, activation=function)
    torch.compiler.reset()
    ours = torch.compile(ours, fullgraph=True, backend="aot_eager") if compiled else ours
    check_gradients(ours, exact, tensors, data.normal((20, 136)), PLAIN_LAYER)


# Each is a kernel of its own.
FORMS = [
    (BF16, "side by side", {}),
    (BF16, "alternating", {"block": (1, 32), "power_of_two": True}),
    (F16, "side by side", {"block": (1, None), "dtype": E5M2}),
    (F32, "alternating", {"block": (1, 64)}),
    (F16, "transposed", {}),
    (BF16, "misaligned", {"block": (1, None), "power_of_two": True}),
]


@pytest.mark.memcheck
@pytest.mark.parametrize(("dtype", "layout", "form"), FORMS)
def test_any_shape_in_each_form(gk, data, dtype, layout, form):
    lengths = [8, 136, 4104] if layout in ("side by side", "alternating") else [7, 129, 4101]
    for leading, length in zip([(2,), (3, 11), (17,)], lengths, strict=True):
        check(gk, squared_relu, *halves(data, (*leading, length), dtype, layout), **form)


def test_the_cast_has_the_bits_of_quantize(gk, data):
    gate, up = halves(data, (5, 384), BF16, "side by side")
    gate[0, :128], gate[1, 3], gate[2, 200] = 0, torch.nan, torch.inf
    values, scale = gk.quantize_gated(gate, up, activation=lambda g, u: g * u)
    expected = gk.quantize(gate.float() * up.float())
    assert torch.equal(scale.isfinite(), expected.scale.isfinite()) and scale[1, 0].isnan()
    finite = [0, 3, 4]
    assert_same_bits((values[finite], scale[finite]), [part[finite] for part in expected])
    assert scale.stride() == expected.scale.stride()


@pytest.mark.parametrize("shape", [(0, 256), (3, 0)])
def test_empty_inputs(gk, data, shape):
    x = data.normal(shape)
    assert_same_bits(gk.quantize_gated(x, x, activation=squared_relu), gk.quantize(x))


def scaled_by(factor):
    return lambda gate, up: gate * up * factor


@pytest.mark.compile
@pytest.mark.parametrize("backend", [None, "eager", "aot_eager", "inductor"])
def test_a_number_that_the_function_reads_never_goes_stale(gk, data, backend):
    def run(gate, up, function):
        return gk.quantize_gated(gate, up, activation=function)

    torch.compiler.reset()
    run = torch.compile(run, fullgraph=True, backend=backend) if backend else run
    gate, up = halves(data, (3, 128), BF16, "contiguous")
    for factor in (2.0, 3.0, 5.0, 2.0):
        function = scaled_by(factor)
        assert_quantizes(run(gate, up, function), expect(gated, function, gate, up))


@pytest.mark.parametrize(
    ("dtype", "block", "inner"),
    [(E4M3, (128, 128), 192), (E4M3, (1, None), 100), (E4M3, (1, 1), 40), (BF16, None, 72)],
)
@pytest.mark.parametrize("interleaved", [False, True])
def test_moe(gk, data, dtype, block, inner, interleaved):
    x, gate_up, down, ids, weights = data.layer(70, 256, inner, 4, 2, dtype, block)
    ids[::5, 0] = -1
    biases = {"gate_up_bias": data.integers((4, 2 * inner)) / 4, "down_bias": data.normal((4, 256))}
    options = {"activation": squared_relu, "gated": squared_relu, "interleaved": interleaved}
    check_moe(gk, x, gate_up, down, ids, weights, **options, **biases)


def test_moe_has_the_gradients_of_the_same_built_in_gate(gk, data):
    x, gate_up, down, ids, weights = data.layer(20, 128, 64, 4, 2, F16)
    inputs, gradient = (
        [t.requires_grad_() for t in (x, gate_up, down, weights)],
        data.normal(x.shape, F16),
    )
    results = [gk.moe(x, gate_up, down, ids, weights, activation=f) for f in (swiglu, "silu")]
    for ours, theirs in zip(
        *[torch.autograd.grad(y, inputs, gradient) for y in results], strict=True
    ):
        assert_close(ours, theirs.double(), 2e-3)  # a few roundings to fp16 on each side


def test_a_failure_inside_moe_reaches_the_caller(gk, data, monkeypatch):
    def fail(*arguments):
        raise LookupError("from the gate")

    monkeypatch.setattr(gk._moe.custom, "apply", fail)
    with pytest.raises(LookupError, match="from the gate"):
        gk.moe(*data.layer(4, 128, 128, 2, 1), activation=swiglu)


def both_calls(gk, data):
    _, *layer = data.layer(6, 256, 128, 4, 2)

    def run(x):
        cast = gk.quantize_gated(*x.chunk(2, -1), activation=squared_relu)
        return cast, gk.moe(x, *layer, activation=lambda gate, up: F.silu(gate) * up.tanh())

    return run


@pytest.mark.compile
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_call_gives_the_eager_bits(gk, data, backend):
    torch.compiler.reset()
    run, x = both_calls(gk, data), data.normal((6, 256))
    assert_same_bits(torch.compile(run, fullgraph=True, backend=backend)(x), run(x))


@pytest.mark.compile
def test_every_operation_can_be_traced_by_the_compiler(gk, data):
    def run(gate, up):
        return [gk.quantize_gated(gate, up, activation=f) for f in FUNCTIONS.values()]

    torch.compiler.reset()
    inputs = halves(data, (9, 264), F32, "contiguous")
    assert_same_bits(torch.compile(run, fullgraph=True, backend="eager")(*inputs), run(*inputs))


@pytest.mark.compile
def test_a_compiled_layer_can_be_trained(gk, data):
    x, *layer = data.layer(6, 128, 64, 4, 2, BF16)

    def run(x):
        return gk.moe(x, *layer, activation=squared_relu)

    torch.compiler.reset()
    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    x.requires_grad_()
    assert_same_bits(*[torch.autograd.grad(f(x).sum(), x) for f in (compiled, run)])


@pytest.mark.compile
def test_an_error_points_at_the_users_line_when_compiled(gk):
    torch.compiler.reset()
    compiled = torch.compile(gk.quantize_gated, fullgraph=True, backend="eager")
    with pytest.raises(Exception, match=r"(?s)it uses softmax.*torch\.softmax\(gate, -1\) \* up"):
        compiled(torch.ones(8), torch.ones(8), activation=mixes_elements)


@pytest.mark.gpu
def test_a_graph_can_hold_the_first_call(gk, data, monkeypatch):
    run, x = both_calls(gk, data), data.normal((6, 256))
    run(x)
    kept = module(gk, "custom_launch")._kernels  # noqa: F841, since other graphs may hold them
    monkeypatch.setattr(module(gk, "custom_launch"), "_kernels", {})
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = run(x)
    x.copy_(data.normal(x.shape))
    graph.replay()
    assert_same_bits(captured, run(x))


@pytest.mark.gpu
def test_other_threads_streams_and_shapes_reuse_the_kernel(gk, data, monkeypatch):
    gate, up = halves(data, (40, 512), BF16, "side by side")
    expected = check(gk, squared_relu, gate, up)
    monkeypatch.delattr(module(gk, "cute_kernel"), "compile_kernel")

    def on_a_new_stream():
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            late = torch.zeros_like(gate[:7])
            torch.cuda._sleep(20_000_000)
            result = gk.quantize_gated(late.copy_(gate[:7]), up[:7], activation=squared_relu)
        stream.synchronize()
        return result

    with ThreadPoolExecutor(1) as pool:
        assert_same_bits(pool.submit(on_a_new_stream).result(), [part[:7] for part in expected])


def branches(gate, up):
    doubled = 2 * gate
    return doubled if gate > 0 else up


def calls_math(gate, up):
    return math.exp(gate) * up


def mixes_elements(gate, up):
    return torch.softmax(gate, -1) * up


def calls_a_helper(gate, up):
    return branches(gate, up)


def takes_three(gate, up, limit):
    return gate


def may_take_two(x, other=None):
    return x


def returns_nothing(gate, up):
    gate * up


@pytest.mark.parametrize(
    ("function", "reason", "line"),
    [
        (branches, "branches on a value; use torch.where", "return doubled if gate > 0 else up"),
        (calls_a_helper, "branches on a value", "return doubled if gate > 0 else up"),
        (calls_math, "use torch's functions, not math's", "return math.exp(gate) * up"),
        (mixes_elements, "it uses softmax, but may use only", "torch.softmax(gate, -1)"),
        (lambda g, u: g.sum() * u, "it uses sum", "g.sum() * u"),
        (lambda g, u: g * torch.ones(1), "it uses a Tensor", "g * torch.ones(1)"),
        (lambda g, u: F.relu(g, inplace=True), "in place", "F.relu(g, inplace=True)"),
        (takes_three, "missing 1 required positional argument", "def takes_three("),
        (may_take_two, "other may be the up value or an option", "def may_take_two("),
        (lambda *values: F.elu(*values), "gives elu a value as an option", "F.elu(*values)"),
        (returns_nothing, "returns a NoneType", "def returns_nothing(gate, up):"),
    ],
)
def test_an_error_points_at_the_users_line(gk, function, reason, line):
    with pytest.raises(TypeError, match=r"^activation cannot be compiled") as refusal:
        gk.quantize_gated(torch.ones(8), torch.ones(8), activation=function)
    message = str(refusal.value)
    assert reason in message and line in message
    number = int(re.search(rf'File "{re.escape(__file__)}", line (\d+)', message)[1])
    with open(__file__) as source:
        assert line in source.readlines()[number - 1]


def test_the_tensors_are_checked_as_for_a_built_in_gate(gk, data):
    x = data.normal((4, 64))
    with pytest.raises(ValueError, match="up has shape"):
        gk.quantize_gated(x, x[1:], activation=swiglu)
    with pytest.raises(TypeError, match="gate has dtype int32"):
        gk.quantize_gated(x.int(), x, activation=swiglu)


def test_a_missing_dsl_is_named(gk, monkeypatch):
    monkeypatch.setitem(sys.modules, "cutlass", None)
    monkeypatch.delitem(sys.modules, f"{gk.__name__}._quantize.cute_kernel", raising=False)
    monkeypatch.delattr(gk._quantize, "cute_kernel", raising=False)
    with pytest.raises(NotImplementedError, match="needs nvidia-cutlass-dsl"):
        module(gk, "custom_launch")._dsl()


def compile_for(gk, architecture, function, *form):
    formula = module(gk, "formula").formula_of(function)
    variant = module(gk, "custom_launch").Variant(formula, *form, architecture)
    return module(gk, "cute_kernel").compile_kernel(variant, "--keep-ptx")


def everything(g, u):
    return sum(function(g, u) for function in FUNCTIONS.values())


@needs_dsl
@pytest.mark.parametrize(
    ("function", "form", "instructions"),
    [
        (swiglu, (BF16, E4M3, 128, False, "whole"), ["ld.global.v4", "satfinite.e4m3x2", "shfl"]),
        (swiglu, (F16, E5M2, None, True, "alternating"), ["satfinite.e5m2x2", "st.shared"]),
        (swiglu, (F32, E4M3, 1, False, "strided"), ["satfinite.e4m3x2"]),
        (everything, (F32, BF16, 8, False, "whole"), ["cvt.rn.bf16"]),
    ],
)
def test_it_compiles_for_hopper_without_a_gpu(
    gk, function, form, instructions, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)  # where the DSL leaves the PTX
    ptx = compile_for(gk, "sm_90a", function, *form).__ptx__
    assert ".target sm_90" in ptx and ptx.count(".entry") == 1
    assert [name for name in instructions if name not in ptx] == []


@needs_dsl
@pytest.mark.parametrize("architecture", ["sm_80", "sm_86", "sm_89", "sm_100a", "sm_120a"])
@pytest.mark.parametrize(("dtype", "access"), [(E4M3, "whole"), (E5M2, "strided")], ids=str)
def test_it_compiles_for_other_gpus(gk, architecture, dtype, access, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ptx = compile_for(gk, architecture, swiglu, BF16, dtype, 128, False, access).__ptx__
    assert f".target {architecture}" in ptx
    assert ("satfinite" in ptx) == (not architecture.startswith("sm_8"))


@needs_dsl
@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_rounding_by_hand_gives_the_hardwares_bits(gk, data, dtype, monkeypatch):
    gate = data.normal((37, 1024), F32) * data.put(2 ** (-24 * torch.rand(37, 1024)))
    gate[1, 5], gate[2, 7] = torch.nan, torch.inf
    inputs, options = (
        (gate, torch.ones_like(gate)),
        dict(activation=lambda g, u: g * u, dtype=dtype),
    )
    expected = gk.quantize_gated(*inputs, **options)
    major, minor = torch.cuda.get_device_capability()
    here = {f"sm_{major}{minor}", f"sm_{major}{minor}a"}
    monkeypatch.setattr(module(gk, "cute_kernel"), "_ROUNDING_BY_HAND", here)
    monkeypatch.setattr(module(gk, "custom_launch"), "_kernels", {})
    assert_same_bits(gk.quantize_gated(*inputs, **options), expected)


@needs_dsl
def test_a_launch_would_pass_whole_addresses_and_the_stream(gk, tmp_path, monkeypatch):
    from cuda.bindings.driver import CUstream

    monkeypatch.chdir(tmp_path)
    kernel = compile_for(gk, "sm_90a", swiglu, BF16, E4M3, 128, False, "whole")
    values = [2**46 + i for i in range(15)]
    arguments = module(gk, "cute_kernel").Numbers(values[:-1]), CUstream(values[-1])
    pointers, _ = kernel.generate_execution_args(*arguments)
    assert [ctypes.cast(at, ctypes.POINTER(ctypes.c_int64))[0] for at in pointers] == values
