"""Every function under `torch.compile(fullgraph=True)`, and every op under `opcheck`."""

import re

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..models import support
from ..support.calls import offered
from ..support.checks import assert_same_bits
from ..support.data import BF16, Data
from ..support.reference import relative_error

pytestmark = pytest.mark.compile

CALLS, WRITING_CALLS = offered("CALLS"), offered("WRITING_CALLS")
SMALL_CALLS = {name: make for name, make in CALLS.items() if "many" not in name}
ONE_CALL_OF_EACH_OP = SMALL_CALLS | WRITING_CALLS | offered("FURTHER_CALLS")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


@pytest.mark.parametrize("name", CALLS)
def test_a_compiled_call_gives_the_eager_bits(gk, data, name):
    call = CALLS[name](gk, data)
    assert_same_bits(compiled(call.function)(*call.inputs), call())


@pytest.mark.parametrize("name", WRITING_CALLS)
def test_a_compiled_call_writes_into_out(gk, data, name):
    call = WRITING_CALLS[name](gk, data)
    *inputs, out = call.inputs
    copy = out.clone()
    result = compiled(call.function)(*inputs, copy)
    assert_same_bits((result, copy), (call(), out))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_quantise_and_multiply_with_the_compilers_strides(gk, data, backend):
    def function(x, weight):
        values, scale = gk.quantize(x)
        return gk.gemm((values, scale), weight), gk.gemm((values, 2 * scale), weight)

    inputs = data.normal((5, 384)), data.weight((136, 384))
    assert_same_bits(compiled(function, backend)(*inputs), function(*inputs))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_one_graph_serves_every_token_count(gk, data, backend):
    _, gate_up, down, _, _ = data.layer(1, 256, 128, experts=8, top_k=2)
    router, mixer = data.weight((8, 256), dtype=BF16), data.weight((256, 256))
    activation = gk.GatedActivation(alpha=1.702, gate_limit=7.0, up_limit=7.0, up_offset=1.0)

    def layer(x):
        mixed = gk.gemm(gk.quantize(x), mixer)
        ids, weights = gk.route(gk.linear(mixed, router), 2)
        return gk.linear(gk.moe(mixed, gate_up, down, ids, weights, activation=activation), mixer)

    function = compiled(layer, backend)
    for turn, tokens in enumerate([5, 2, 8, 131]):
        x = data.normal((tokens, 256))
        torch._dynamo.mark_dynamic(x, 0)
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            assert_same_bits(function(x), layer(x))


def test_a_bad_argument_is_named_when_compiled(gk, data):
    with pytest.raises(Exception, match=r"\bbias\b.*\b7\b"):
        compiled(gk.linear)(data.normal((5, 256)), data.weight((128, 256)), data.normal([7]))


class OpRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "gemm_kernels" in op.namespace:
            self.calls.append((op, args, kwargs))
        return op(*args, **(kwargs or {}))


def ops_of(gk, data, name):
    call = ONE_CALL_OF_EACH_OP[name](gk, data)
    with OpRecorder() as recorder:
        call()
    assert recorder.calls
    return recorder.calls


@pytest.mark.parametrize("name", ONE_CALL_OF_EACH_OP)
def test_opcheck(gk, data, name, monkeypatch):
    allclose = torch.allclose

    def allclose_with_fp8(*tensors, **options):
        """opcheck looks for changed inputs with `allclose`, which torch lacks for FP8."""
        return allclose(*(t.float() if t.element_size() == 1 else t for t in tensors), **options)

    monkeypatch.setattr(torch, "allclose", allclose_with_fp8)
    for op, args, kwargs in ops_of(gk, data, name):
        torch.library.opcheck(op, args, kwargs, rtol=0, atol=0)


def test_opcheck_reaches_every_op_that_computes(gk):
    calls = [call for name in ONE_CALL_OF_EACH_OP for call in ops_of(gk, Data("cpu"), name)]
    checked = {op._schema.name for op, _, _ in calls}
    prefix = calls[0][0].namespace + "::"
    schemas = [s for s in torch._C._jit_get_all_schemas() if s.name.startswith(prefix)]
    with_tensors = {schema.name for schema in schemas if "Tensor" in str(schema)}
    # The op NAME runs NAME_out. The first two of the rest only raise.
    checked |= {name + "_out" for name in checked}
    unchecked = ["refuse_backward", "refuse_derivatives", *offered("INNER_OPS")]
    unchecked += offered("CUDA_ONLY_OPS")
    assert with_tensors - checked == {prefix + name for name in unchecked}


@pytest.mark.parametrize("format", ["mxfp4", "uint4"])
def test_inductor_takes_results_as_they_are(gk, data, format):
    """It has no code for e8m0, which must not stop it from passing such scales on."""
    from torch._inductor.utils import run_and_get_code  # which takes seconds

    weight = gk.quantize_packed(data.normal((40, 96)), format)
    function = compiled(lambda x: gk.quantize(gk.linear(x, weight)), "inductor", dynamic=True)
    x = data.normal((5, 96))
    result, (code,) = run_and_get_code(function, x)
    assert_same_bits(result, gk.quantize(gk.linear(x, weight)))
    assert not re.search(r"\.copy_\(|cpp_fused|triton_poi", code)
    assert code.count("= empty_strided") <= 3  # one for each result


def check_one_graph_serves(model, backend):
    function = compiled(model, backend, dynamic=True)
    for turn, shape in enumerate([(2, 7), (2, 3), (3, 16), (2, 131)]):
        ids = support.tokens(model.device, *shape)
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            result = support.logits(function, ids)
        if backend == "inductor":  # it rounds the other steps differently, and FP8 then does too
            assert relative_error(result, support.logits(model, ids)) < 0.1
        else:
            assert_same_bits(result, support.logits(model, ids))


def test_one_graph_serves_a_converted_model_at_every_token_count(gk, data):
    model = support.small_model("gpt_oss", data.device, num_hidden_layers=1)
    gk.convert_model(model)
    check_one_graph_serves(model, "aot_eager")


def test_one_graph_serves_a_patched_model_at_every_token_count(gk, tmp_path):
    torch.manual_seed(0)
    _, model = support.loaded_fp8_model("qwen3_moe", tmp_path, num_hidden_layers=1)
    gk.patch_model(model)
    check_one_graph_serves(model, "inductor")


def test_one_graph_passes_gradients_through_the_modules(gk):
    torch.manual_seed(0)
    data = Data("cpu")
    _, gate_up, down, _, _ = data.layer(1, 256, 128, experts=4, top_k=2)
    grouped = support.their_linear(data.weight((256, 128)), groups=2)
    modules = torch.nn.ModuleList(
        [torch.nn.Linear(256, 256), grouped, support.their_experts(gate_up, down)]
    )
    gk.convert_model(modules)
    assert gk.patch_model(modules).changed == ["1", "2"]

    def layer(x, ids, weights):
        mixed = modules[1](modules[0](x).unflatten(1, (2, 128))).flatten(1)
        return modules[2](mixed, ids, weights)

    function = compiled(layer, dynamic=True)
    for turn, tokens in enumerate([5, 19]):
        x, (ids, weights) = data.normal((tokens, 256)), data.routing(tokens, 4, 2)
        leaves = [x.requires_grad_(), weights.requires_grad_(), modules[0].bias]
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            ours, eager = (
                torch.autograd.grad(f(x, ids, weights).sum(), leaves) for f in (function, layer)
            )
        assert_same_bits(ours, eager)


def test_the_stand_ins_for_the_triton_kernels_compile(gk, data):
    weight, block = data.weight((4, 256, 256)), [128, 128]

    def products(x, ids, offsets):
        return (
            gk.matmul_2d(x, weight[0][0], weight[1][0], block, torch.float32),
            gk.matmul_batched(x, *weight, ids, block),
            gk.matmul_grouped(x, *weight, offsets, None, block),
        )

    function = compiled(products)
    for turn, rows in enumerate([9, 20]):
        inputs = (
            data.normal((rows, 256)),
            data.put(torch.randint(5, [rows])),
            data.indices([1, 4, 4, 8]),
        )
        for tensor in inputs[:2]:
            torch._dynamo.mark_dynamic(tensor, 0)
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            assert_same_bits(function(*inputs), products(*inputs))
