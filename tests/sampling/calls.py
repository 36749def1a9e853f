"""What the promises run of this family: see support/calls.py. Chance has no say in these."""

import torch
import torch.nn.functional as F

from ..support.calls import Call
from ..support.data import F32


def _sample(gk, data):
    def function(logits, temperature):
        return gk.sample(logits, temperature=temperature, top_k=5, top_p=0.0)

    return Call(function, (data.normal((4, 1024), F32), data.put(0.5 + torch.rand(4))))


def _verify(gk, data):
    target = F.one_hot(torch.randint(2, (8, 3)), 64).float()
    return Call(
        gk.verify_draft, data.put((torch.randint(2, (8, 2)), torch.rand(8, 2, 64) / 2, target))
    )


CALLS = {"sample": _sample, "verify draft": _verify}
