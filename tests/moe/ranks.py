"""Runs a layer on the ranks of a process group, each with its part of the tokens and experts."""

import datetime
import os
import traceback
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from tools.load import load_package

from ..support import reference

TOKENS = 40
OF_TOKENS = ("x", "expert_ids", "expert_weights", "gradient")
UNEVEN = {1: [TOKENS], 2: [15, 25], 3: [15, 7, 18]}
FIRST_EMPTY = {1: [TOKENS], 2: [0, TOKENS], 3: [0, 25, 15]}


@dataclass
class Case:
    """A whole layer, on the CPU. `tensors` has `moe`'s by name, and the result's `gradient`."""

    tensors: dict
    options: dict = field(default_factory=dict)
    counts: dict = field(default_factory=lambda: UNEVEN)

    def trained(self):
        plain = [name for name, value in self.tensors.items() if isinstance(value, torch.Tensor)]
        return [name for name in plain if name not in ("expert_ids", "gradient")]

    def part(self, rank, ranks, device):
        def of(name, tensor):
            sizes = self.counts[ranks] if name in OF_TOKENS else len(tensor) // ranks
            return tensor.split(sizes)[rank].to(device, copy=True)

        return {
            name: tree_map_only(torch.Tensor, lambda tensor, name=name: of(name, tensor), value)
            for name, value in self.tensors.items()
        }

    def expected(self):
        """In float64: the result with the layer's roundings, and the gradients without them."""
        given, options = dict(self.tensors), {"interleaved": self.options.get("interleaved", False)}

        def layer(gate_up, **tensors):
            if not self.options.get("gated", True):
                activation = reference.ACTIVATIONS[self.options["activation"]]
                gate_up, options["gated"] = gate_up.repeat(1, 2, 1), lambda x, _: activation(x)
            return reference.moe(gate_up=gate_up, **tensors, **options)

        exact = {name: reference.real(value) for name, value in given.items()}
        exact["expert_ids"] = given["expert_ids"]
        if "compute_dtype" in self.options:
            for name in ("gate_up", "down"):
                given[name] = reference.quantize(given[name], block=(128, 128))
        return step(layer, exact, self.trained()) | step(layer, given, [])


def step(layer, tensors, trained):
    """The result, and the gradient of each tensor that is `trained`."""
    arguments = {name: value for name, value in tensors.items() if name != "gradient"}
    leaves = {name: tensors[name].detach().requires_grad_() for name in trained}
    result = layer(**arguments | leaves)
    inputs = list(leaves.values())
    gradients = torch.autograd.grad(result, inputs, tensors["gradient"]) if inputs else ()
    return {"result": result.detach(), **dict(zip(leaves, gradients, strict=True))}


def joined(steps):
    """The ranks' parts as a whole, for the names that all have."""
    names = [name for name in steps[0] if all(name in each for each in steps)]
    return {name: torch.cat([each[name] for each in steps]) for name in names}


@dataclass
class Rank:
    gk: object
    index: int
    ranks: int
    device: str

    def part(self, case):
        return case.part(self.index, self.ranks, self.device)

    def layer(self, **options):
        return lambda **tensors: self.gk.expert_parallel_moe(**tensors, **options)

    def step(self, case, trained=None, **form):
        trained = case.trained() if trained is None else trained
        return step(self.layer(**case.options, **form), self.part(case), trained)


def _run(index, ranks, backend, device, jobs, folder):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=300)  # one rank may compile for longer than another
    dist.init_process_group(backend, f"file://{folder}/store", timeout, ranks, index)
    rank = Rank(load_package(), index, ranks, device)
    for job in jobs:
        try:
            found = tree_map_only(torch.Tensor, lambda t: t.detach().cpu(), job(rank))
        except BaseException:
            traceback.print_exc()  # spawn may report only the rank that then lost its peer
            raise
        torch.save(found, folder / f"{job.__name__}-{index}.pt")
    dist.destroy_process_group()


def spawn(jobs, backend, device, ranks, folder):
    """Starts the processes once, and calls each job with a `Rank` in each."""
    torch.multiprocessing.spawn(_run, (ranks, backend, device, jobs, folder), ranks)


def found_by(job, folder):
    """What the job returned on each rank."""
    return [torch.load(path) for path in sorted(folder.glob(f"{job.__name__}-*.pt"))]
