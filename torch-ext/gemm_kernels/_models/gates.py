"""Finds the `GatedActivation` that one of transformers' expert modules applies."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Union

import torch

from .._base import modes
from .._moe.layer import moe
from .._quantize.activations import GatedActivation

Gate = Union[str, GatedActivation]

# By the name of the class of `act_fn`.
_FUNCTIONS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "FastGELUActivation": "gelu_tanh",
    "AccurateGELUActivation": "gelu_tanh",
    "ReLU": "relu",
}


def _clamped_before(name: str, limit: float) -> Gate:
    return GatedActivation(name, gate_limit=limit, up_limit=limit)


def _clamped_after(name: str, limit: float) -> Gate:
    return GatedActivation(name, activated_limit=limit, up_limit=limit)


def _gpt_oss(alpha: float, limit: float | None) -> Gate:
    return GatedActivation(alpha=alpha, gate_limit=limit, up_limit=limit, up_offset=1.0)


def declared_gate(experts: Any) -> Gate:
    """What the attributes of transformers' `FP8Experts` ask for. Cheap enough for every call."""
    fields = experts.__dict__  # older releases lack some, and a failed getattr is slow
    limit = fields.get("limit")
    if fields.get("gate_softcap") is not None:
        return GatedActivation(gate_cap=experts.gate_softcap, up_cap=experts.up_softcap)
    if fields.get("swiglu_alpha") is not None:
        return _gpt_oss(experts.swiglu_alpha, limit)
    function = type(experts.act_fn).__name__
    if function not in _FUNCTIONS:
        raise ValueError(f"act_fn is {function}, but must be SiLU, GELU or ReLU")
    name = _FUNCTIONS[function]
    if limit is None:
        return name
    return (_clamped_after if fields.get("limit_after_act") else _clamped_before)(name, limit)


def _numbers(experts: Any, *names: str) -> list[float]:
    holders = (experts, getattr(experts, "config", None))
    values = [getattr(holder, name, None) for holder in holders for name in names]
    return [float(value) for value in values if isinstance(value, (int, float)) and value > 0]


def _candidates(experts: Any) -> Iterator[Gate]:
    yield from modes.GATES
    if not experts.has_gate:
        return
    for limit in _numbers(experts, "limit", "swiglu_limit"):
        for name in modes.GATES:
            yield _clamped_before(name, limit)
            yield _clamped_after(name, limit)
        for alpha in _numbers(experts, "alpha", "swiglu_alpha"):
            yield _gpt_oss(alpha, limit)
    for gate_cap in _numbers(experts, "gate_softcap", "mlp_gate_softcap"):
        for up_cap in _numbers(experts, "up_softcap", "mlp_up_softcap"):
            yield GatedActivation(gate_cap=gate_cap, up_cap=up_cap)


def applies(experts: Any, gate: Gate) -> bool:
    """Compares the module's own activation with `moe` on an expert made of identity matrices."""
    with torch.device("cpu"), torch.no_grad():
        sizes = torch.logspace(-1, 3, 13, dtype=torch.float32)
        values = torch.cat([sizes, -sizes])
        gates, ups = torch.cartesian_prod(values, values).unbind(1)
        interleaved = not experts.is_concatenated
        columns = [gates, ups, gates, ups] if interleaved else [gates, gates, ups, ups]
        x = torch.stack(columns, 1)
        identity = torch.eye(4, dtype=torch.float32)[None]
        ids = torch.zeros(len(x), 1, dtype=torch.int32)
        layer = (x, identity, identity[..., :2], ids, torch.ones_like(x[:, :1]))
        if experts.has_gate:
            ours = moe(*layer, activation=gate, interleaved=interleaved)[:, :2]
        else:
            ours = moe(x, identity, identity, *layer[3:], activation=gate, gated=False)
        try:
            theirs = experts._apply_gate(x) if experts.has_gate else experts.act_fn(x)
        except RuntimeError:  # it has weights of its own, on another device or of the true width
            return False
        room = 2e-5 * (ours.abs() + ups.abs()[:, None] + 1)
        return bool(theirs.shape == ours.shape and ((theirs - ours).abs() <= room).all())


def matching_gate(experts: Any) -> Gate | None:
    """Each model spells its gate in its own way, so its numbers are tried in every known form."""
    return next((gate for gate in _candidates(experts) if applies(experts, gate)), None)
