"""`convert_model` leaves a weight plain if another module reads it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ..support.data import BF16
from . import support


def by_hand(layer, x):
    return x @ layer.weight.float().T


class Borrower(nn.Module):
    def forward(self, x, layer):
        return F.linear(x, layer.weight)


def in_a_loop(self, x):
    for layer in self.stack:
        x = F.linear(x, layer.weight)
    return self.first(x)


def through_a_variable(self, x):
    layer = self.second
    return self.first(x) @ layer.weight


@torch.no_grad()
def decorated(self, x):
    return self.first(x) @ self.block.inner.weight


# Each forward pass, and the layers that it keeps plain.
CASES = {
    "calls": (lambda self, x: self.second(self.first(x)), []),
    "shape and device": (
        lambda self, x: x.to(self.first.weight.device)[: self.first.weight.shape[0]],
        [],
    ),
    "values": (lambda self, x: self.first(x) @ self.second.weight.float(), ["second"]),
    "dtype": (lambda self, x: self.second(self.first(x).to(self.second.weight.dtype)), ["second"]),
    "first parameter": (lambda self, x: x.to(next(self.parameters()).dtype), ["first"]),
    "a child's": (lambda self, x: x.to(next(self.second.parameters()).dtype), ["second"]),
    "helper": (lambda self, x: by_hand(self.second, self.first(x)), ["second"]),
    "variable": (through_a_variable, ["second"]),
    "property": (lambda self, x: self.first(x) @ self.last.weight, ["second"]),
    "getattr": (lambda self, x: x @ getattr(self.second, "weight", None), ["second"]),
    "either": (
        lambda self, x: x @ (self.first if x.any() else self.second).weight,
        ["first", "second"],
    ),
    "loop": (in_a_loop, ["stack.0"]),
    "index": (lambda self, x: self.first(x) @ self.stack[0].weight, ["stack.0"]),
    "comprehension": (lambda self, x: sum(x @ m.weight for m in self.stack), ["stack.0"]),
    "grandchild": (decorated, ["block.inner"]),
    "another module": (lambda self, x: self.borrower(self.first(x), self.second), ["second"]),
}


@pytest.mark.parametrize("case", CASES)
def test_each_way_to_reach_a_weight(gk, case):
    forward, plain = CASES[case]
    members = {"forward": forward}
    if case == "property":
        members["last"] = property(lambda self: self.second)
    model = type("Parent", (nn.Module,), members)()
    model.first, model.second = nn.Linear(64, 64), nn.Linear(64, 64)
    model.stack = nn.ModuleList([nn.Linear(64, 64)])
    model.block = nn.ModuleDict({"inner": nn.Linear(64, 64)})
    if case == "another module":
        model.borrower = Borrower()
    report = gk.convert_model(model)
    assert report.left_alone == dict.fromkeys(plain, "its parent reads the weight directly")


def test_other_methods_count_but_initialisation_does_not(gk):
    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(64, 64), nn.Linear(64, 64)
            self.reset_parameters()

        def reset_parameters(self):
            nn.init.normal_(self.first.weight)

        def decode(self, x):
            return by_hand(self.second, x)

    assert gk.convert_model(Parent()).changed == ["first"]


@pytest.mark.parametrize(
    ("kind", "sizes", "plain"),
    [
        ("mamba", {}, ["dt_proj", "out_proj", "x_proj"]),
        ("mamba2", {"num_heads": 2, "n_groups": 1}, ["out_proj"]),
        ("longt5", {"d_ff": 64, "num_heads": 1, "num_decoder_layers": 1}, ["wo"]),
        ("gemma4_vision", {"intermediate_size": 64}, ["input_proj"]),
    ],
)
def test_models_that_read_weights(gk, kind, sizes, plain):
    transformers = support.transformers()
    config = transformers.AutoConfig.for_model(kind, hidden_size=64, num_hidden_layers=1, **sizes)
    with torch.device("meta"):
        report = gk.convert_model(transformers.AutoModel.from_config(config, dtype=BF16))
    read = {name.rpartition(".")[2] for name, why in report.left_alone.items() if "reads" in why}
    assert report.changed and sorted(read) == plain
