"""Forward mode, `torch.func` and second derivatives are right or an error, never zero."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, jacfwd, jvp, vmap

from ..support import reference
from ..support.calls import offered
from ..support.checks import assert_close, assert_exact, assert_same_bits, assert_untouched
from ..support.data import BF16, F32

CALLS, FUNCTIONS_OF_X = offered("CALLS"), offered("FUNCTIONS_OF_X")
FORWARD, REVERSE = "no forward-mode derivatives", "no gradients inside torch.func"


@pytest.mark.parametrize("name", [name for name in CALLS if "many" not in name])
def test_a_tangent_of_any_input_is_refused(gk, data, name):
    call = CALLS[name](gk, data)
    leaves, structure = torch.utils._pytree.tree_flatten(call.inputs)
    expected = call()
    with forward_ad.dual_level():
        assert_same_bits(call(), expected)
        for place, leaf in enumerate(leaves):
            if leaf.is_floating_point():
                duals = [*leaves[:place], forward_ad.make_dual(leaf, leaf), *leaves[place + 1 :]]
                with pytest.raises(NotImplementedError, match=FORWARD):
                    call.function(*structure.unflatten(duals))


def inside_another_jvp(function, x):
    def inner(x):
        return jvp(lambda y: function(x * 1) * y, (x.new_ones(()),), (x.new_ones(()),))[1]

    return jvp(inner, (x,), (x,))


FORWARD_MODES = {
    "jvp": lambda function, x: jvp(function, (x,), (x,)),
    "jvp without grad": lambda function, x: torch.no_grad()(jvp)(function, (x,), (x,)),
    "jacfwd": lambda function, x: jacfwd(lambda y: function(x * y))(x.new_ones(())),
    "jvp of vmap": lambda function, x: jvp(vmap(function), (x[None],), (x[None],)),
    "jvp of jvp": inside_another_jvp,
}


@pytest.mark.parametrize("mode", FORWARD_MODES)
def test_every_forward_mode_is_refused(gk, data, mode):
    for make in FUNCTIONS_OF_X.values():
        function = make(gk, data)
        with pytest.raises(NotImplementedError, match=FORWARD):
            FORWARD_MODES[mode](function, data.normal((32, 128)))


def test_a_constant_may_pass_through_a_call_inside_a_transform(gk, data):
    x, weight = data.integers((4, 32), F32), data.integers((4, 32), F32)
    product = reference.gemm(x, weight).cpu()

    def function(x):
        return gk.linear(x.detach(), weight) * x[:, :4]

    assert_exact(jvp(function, (x,), (torch.ones_like(x),))[1], product)
    assert_exact(grad(lambda x: function(x).sum())(x)[:, :4], product)


def test_nothing_is_written_before_the_refusal(gk, data):
    x, out = data.normal((4, 32)), data.nans((4, 4), BF16)
    with forward_ad.dual_level():
        for write in (
            lambda a: gk.gemm(a, x, out=out),
            lambda a: gk.deep_gemm.bf16_gemm_nt(a, x, out),
        ):
            with pytest.raises(NotImplementedError, match=FORWARD):
                write(forward_ad.make_dual(x, x))
    assert_untouched(out)


@pytest.mark.parametrize("name", ["linear", "gemm", "route", "moe"])
def test_a_gradient_that_a_transform_hides_is_refused(gk, data, name):
    function, x = FUNCTIONS_OF_X[name](gk, data), data.normal((32, 128))

    def inner(x):
        return grad(lambda y: (function(x * 1) * y).sum())(x.new_ones(()))

    for attempt in (
        lambda: grad(lambda x: function(x).sum())(x),
        lambda: grad(inner)(x),
        lambda: vmap(function)(x[None].requires_grad_()),
    ):
        with pytest.raises(NotImplementedError, match=REVERSE):
            attempt()


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("name", ["linear", "gemm", "route", "moe", "4-bit"])
def test_vmap_gives_what_a_loop_gives(gk, data, name):
    function, xs = FUNCTIONS_OF_X[name](gk, data), data.normal((3, 32, 128))
    assert_same_bits(vmap(function)(xs), torch.stack([function(x) for x in xs]))


@pytest.mark.parametrize("name", ["linear", "linear's weight", "moe", "4-bit"])
def test_second_derivatives_of_products_are_refused(gk, data, name):
    function, x = FUNCTIONS_OF_X[name](gk, data), data.normal((32, 128)).requires_grad_()
    result = function(x)
    (of_x,) = torch.autograd.grad(result.square().sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="first order"):
        torch.autograd.grad(of_x.sum(), x, retain_graph=True)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match=FORWARD):
        torch.autograd.grad(result, x, forward_ad.make_dual(result.detach(), result.detach()))


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid", "sqrt_softplus"])
def test_the_second_derivative_of_route(gk, data, scoring):
    def second(route, logits):
        logits = logits.requires_grad_()
        loss = route(logits, 3, scoring=scoring)[1].square().sum()
        (first,) = torch.autograd.grad(loss, logits, create_graph=True)
        return torch.autograd.grad(first.square().sum(), logits)[0]

    logits = data.normal((9, 16), F32)
    assert_close(second(gk.route, logits.clone()), second(reference.route, logits.cpu().double()))


@pytest.mark.compile
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiled_code_refuses_a_tangent_too(gk, data, backend):
    function, x = FUNCTIONS_OF_X["linear"](gk, data), data.normal((32, 128))
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match=FORWARD):
        torch.compile(lambda x: jvp(function, (x,), (x,)), fullgraph=True, backend=backend)(x)
    compiled = torch.compile(function, fullgraph=True, backend=backend)
    assert_same_bits(compiled(x), function(x))
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match=FORWARD):
        compiled(forward_ad.make_dual(x, x))
    batched = torch.compile(vmap(function), fullgraph=True, backend=backend)
    assert_same_bits(batched(x[None]), function(x)[None])
