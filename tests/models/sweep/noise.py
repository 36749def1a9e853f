"""How far FP8 moves a model's outputs, found by a simulation that does not use the package."""

import copy
import functools

import torch
from torch import nn

from ...support import reference
from .. import support
from . import tiny

BF16_STEP = 2.0**-7
MARGIN, MOST_SIMULATIONS = 1.5, 8


def _errors(found, expected):
    if [t.shape for t in found] != [t.shape for t in expected]:
        return [float("inf")] * len(expected)
    unmasked = [t.abs() < 1e9 for t in expected]  # masked scores would hide the others
    pairs = zip(found, expected, unmasked, strict=True)
    return [reference.relative_error(a[keep], b[keep]) for a, b, keep in pairs]


def _simulated(module, generator, x, *args, **kwargs):
    """Nudges `x` by about bf16's rounding, so that each simulation rounds to FP8 in its own way."""
    nudge = 1 + BF16_STEP / 2 * torch.randn(x.shape, generator=generator).to(x.device)
    rows = (x * nudge).to(x.dtype).reshape(-1, x.shape[-1])
    if isinstance(module, nn.Linear):
        y = support._simulated_linear(module, rows) if len(rows) else module.weight[:, :0].T
    else:
        y = support._simulated_experts(module, rows, *args, *kwargs.values())
    return y.reshape(*x.shape[:-1], y.shape[-1])


class Noise:
    def __init__(self, plain, changed, inputs):
        self.inputs, self.exact = inputs, tiny.outputs(plain, inputs)
        self.model, generator = copy.deepcopy(plain), torch.Generator().manual_seed(0)
        for module in map(self.model.get_submodule, changed):
            module.forward = functools.partial(_simulated, module, generator)
        self.levels, self.simulations = [0.0] * len(self.exact), 0
        self._simulate()

    def _simulate(self):
        errors = _errors(tiny.outputs(self.model, self.inputs), self.exact)
        self.levels = list(map(max, self.levels, errors))
        self.simulations += 1

    def exceeded(self, found, expected):
        """Says which output is further off than FP8 explains, if one is."""
        for index, error in enumerate(_errors(found, expected)):
            # One simulation says little about a few numbers, or about what follows an argmax.
            while not error <= MARGIN * self.levels[index] + BF16_STEP:
                if self.simulations == MOST_SIMULATIONS:
                    return f"output {index} is off by {error:.3f}, not {self.levels[index]:.3f}"
                self._simulate()
        return None
