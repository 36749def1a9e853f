"""cuFFT."""

import math

import torch

from .calling import (
    OBJECTS,
    SCRATCH,
    create,
    memory,
    numbers,
    offer,
    spoil,
    store,
    take_stream,
    update,
)


def _plan(handle, axes, sizes, in_embed, _, __, out_embed, ___, ____, type, count, size):
    assert in_embed is None and out_embed is None and not OBJECTS[handle].allocates
    assert 1 <= axes <= 3 and count > 0 and min(numbers(sizes, axes, torch.int64)) > 0
    update(handle, shape=[count, *numbers(sizes, axes, torch.int64)], type=type)
    store(size, SCRATCH, "u")


def _transform(handle, x, out, direction):
    plan = OBJECTS[handle]
    assert vars(plan).pop("has_stream") and x != out  # in place, reals would need padding
    real, pair = (
        (torch.float64, torch.cdouble) if plan.type & 0x40 else (torch.float32, torch.cfloat)
    )
    whole, dims = plan.shape, [*range(1, len(plan.shape))]
    half = [*whole[:-1], whole[-1] // 2 + 1]
    assert x % pair.itemsize == 0 and out % pair.itemsize == 0
    spoil(vars(plan).pop("work"), SCRATCH)
    if plan.type & 0xF == 0xA:
        memory(out, pair, half).copy_(torch.fft.rfftn(memory(x, real, whole).double(), dim=dims))
    elif plan.type & 0xF == 0xC:
        x = memory(x, pair, half)
        memory(out, real, whole).copy_(torch.fft.irfftn(x.cdouble(), whole[1:], dims, "forward"))
        x.fill_(math.nan)
    else:
        x = memory(x, pair, whole).cdouble()
        sums = (
            torch.fft.fftn(x, dim=dims)
            if direction < 0
            else torch.fft.ifftn(x, None, dims, "forward")
        )
        memory(out, pair, whole).copy_(sums)


offer("cufftCreate", "p", lambda address: create(address, "i", allocates=True))
offer("cufftDestroy", "i", OBJECTS.pop)
offer("cufftSetAutoAllocation", "ii", lambda handle, on: update(handle, allocates=on))
offer("cufftMakePlanMany64", "iippllpllilp", _plan)
offer("cufftSetWorkArea", "ip", lambda handle, work: update(handle, work=work))
offer("cufftSetStream", "ip", take_stream)
offer("cufftXtExec", "ippi", _transform)
