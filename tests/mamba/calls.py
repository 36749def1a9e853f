"""What the promises run of this family: see support/calls.py."""

import torch

from ..support.calls import Call
from .arguments import one_token
from .support import chunk_inputs, conv_inputs, packed, selective_inputs, without


def _call(function, arguments, **options):
    names = [name for name, value in arguments.items() if isinstance(value, torch.Tensor)]
    options |= without(arguments, *names)

    def by_position(*tensors):
        return function(**dict(zip(names, tensors, strict=True)), **options)

    return Call(by_position, tuple(arguments[name].contiguous() for name in names))


def _on_a_copy(function, name):
    """So that a second call gives the same result."""

    def update(**arguments):
        state = arguments.pop(name)
        state = state.clone() if isinstance(state, torch.Tensor) else state
        return function(**arguments, **{name: state}), state

    return update


def _conv(gk, data):
    inputs = conv_inputs(data, 2, 16, 8)
    return _call(gk.mamba.causal_conv1d_fn, inputs, return_final_states=True)


def _conv_update(gk, data):
    inputs = conv_inputs(data, 2, 16, 1)
    inputs["conv_state"] = inputs.pop("initial_states")
    return _call(_on_a_copy(gk.mamba.causal_conv1d_update, "conv_state"), inputs)


def _selective_scan(gk, data):
    return _call(
        gk.mamba.selective_scan_fn, selective_inputs(data, 2, 8, 5), return_last_state=True
    )


def _chunk_scan(gk, data):
    inputs = chunk_inputs(data, 1, 9, 2, 8, 1, 16) | {"seq_idx": packed(data, [4, 5])}
    return _call(
        gk.mamba.mamba_chunk_scan_combined, inputs, chunk_size=64, return_final_states=True
    )


def _state_update(gk, data):
    inputs = one_token(chunk_inputs(data, 2, 1, 2, 8, 1, 16), 0)
    inputs["state"] = data.normal((5, 2, 8, 16))
    inputs["state_batch_indices"] = data.put(torch.randperm(5)[:2])
    return _call(_on_a_copy(gk.mamba.selective_state_update, "state"), inputs)


def _norm(gk, data):
    inputs = {"x": data.normal((5, 64)), "weight": data.normal([64]), "z": data.normal((5, 64))}
    return _call(gk.mamba.rmsnorm_fn, inputs, bias=None, group_size=32)


CALLS = {
    "mamba conv": _conv,
    "mamba conv update": _conv_update,
    "mamba selective scan": _selective_scan,
    "mamba chunk scan": _chunk_scan,
    "mamba state update": _state_update,
    "mamba norm": _norm,
}
WRITING_CACHES = ["mamba conv update", "mamba state update"]
DIFFERENTIABLE = [name for name in CALLS if name not in WRITING_CACHES]
INNER_OPS = [
    f"{name}_backward{ending}"
    for name in ("causal_conv", "state_scan", "gated_norm")
    for ending in ("", "_out")
]
