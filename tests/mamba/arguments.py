"""One call's arguments from another's. The benchmarks use these too."""

from __future__ import annotations

from typing import Any

import torch


def in_float64(arguments: dict[str, Any]) -> dict[str, Any]:
    def convert(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return value.detach().cpu().double() if value.is_floating_point() else value.cpu()

    return {name: convert(value) for name, value in arguments.items()}


def one_token(inputs: dict[str, Any], t: int) -> dict[str, Any]:
    """The arguments of `selective_state_update`, but for the state, from `chunk_inputs`."""
    size, dstate = inputs["x"].shape[3], inputs["B"].shape[3]
    return {
        "x": inputs["x"][:, t],
        "dt": inputs["dt"][:, t, :, None].expand(-1, -1, size),
        "A": inputs["A"][:, None, None].expand(-1, size, dstate),
        "B": inputs["B"][:, t],
        "C": inputs["C"][:, t],
        "D": inputs["D"][:, None].expand(-1, size),
        "dt_bias": inputs["dt_bias"][:, None].expand(-1, size),
        "dt_softplus": True,
    }
