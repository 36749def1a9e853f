"""What the promises run of this family: see support/calls.py."""

from ..support.calls import Call
from .support import INPUTS, gradients_of, post_inputs, pre_inputs, result_gradients


def _forward(name):
    return lambda gk, data: Call(getattr(gk, name), INPUTS[name](data, [2, 3], 64))


def _backward(name):
    def make(gk, data):
        inputs = INPUTS[name](data, [3], 16)
        of_results = result_gradients(gk, data, name, inputs)
        return Call(lambda *given: gradients_of(getattr(gk, name), given, of_results), inputs)

    return make


def _pre_of_x(gk, data):
    weights = pre_inputs(data, [32], 32)[1:]
    return lambda x: gk.mhc_pre(x.unflatten(-1, (4, 32)), *weights)[2]


def _post_of_x(gk, data):
    others = post_inputs(data, [32], 128)[1:]
    return lambda x: gk.mhc_post(x, *others)


CALLS = {name: _forward(name) for name in INPUTS}
DIFFERENTIABLE = list(CALLS)
FURTHER_CALLS = {f"{name} backward": _backward(name) for name in INPUTS}
FUNCTIONS_OF_X = {"mhc_pre": _pre_of_x, "mhc_post": _post_of_x}
