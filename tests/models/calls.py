"""What the promises run of the stand-ins for Triton kernels: see support/calls.py."""

import torch


def _matmul_2d(gk, data):
    weight = data.weight((128, 128))
    return lambda x: gk.matmul_2d(x, *weight, [128, 128])


def _matmul_batched(gk, data):
    stack, ids = data.weight((1, 128, 128)), data.put(torch.randint(2, [32]).int())
    return lambda x: gk.matmul_batched(x, *stack, ids, [128, 128])


FUNCTIONS_OF_X = {"matmul_2d": _matmul_2d, "matmul_batched": _matmul_batched}
