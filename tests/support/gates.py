"""The built-in gates, written out in plain torch."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import reference


def _capped(x: Tensor, cap: float) -> Tensor:
    return cap * torch.tanh(x / cap)


# The fields of a GatedActivation, and the same gate as a function.
GATES: dict[str, tuple[dict[str, Any], Callable[..., Tensor]]] = {
    **{
        name: ({"name": name}, lambda g, u, name=name: reference.ACTIVATIONS[name](g) * u)
        for name in ("silu", "gelu", "gelu_tanh", "relu", "relu2")
    },
    "gpt-oss": (
        {"alpha": 1.702, "gate_limit": 1.5, "up_limit": 1.5, "up_offset": 1.0},
        lambda g, u: (h := g.clamp(max=1.5)) * torch.sigmoid(1.702 * h) * (u.clamp(-1.5, 1.5) + 1),
    ),
    "not zero at zero": (
        {"activated_limit": -0.125, "up_offset": 9.0},
        lambda g, u: F.silu(g).clamp(max=-0.125) * (u + 9),
    ),
    "soft caps": (
        {"gate_cap": 2.0, "up_cap": 1.5},
        lambda g, u: _capped(g, 2.0) * torch.sigmoid(g) * _capped(u, 1.5),
    ),
}
