"""cuRAND, with another sequence than Philox."""

import torch

from .calling import OBJECTS, create, memory, offer, require_stream, take_stream, update


def _next_uniform(handle, count):
    require_stream(handle)
    state = OBJECTS[handle]
    state.offset += count
    generator = torch.Generator().manual_seed(hash((state.seed,)))
    return 1 - torch.rand(state.offset, dtype=torch.float64, generator=generator)[-count:]


def _uniform(handle, out, count):
    memory(out, torch.float32, [count]).copy_(_next_uniform(handle, count))


def _normal(handle, out, count, mean, std):
    assert count % 2 == 0
    values = torch.special.ndtri(_next_uniform(handle, count))
    memory(out, torch.float32, [count]).copy_(mean + std * values)


offer("curandCreateGenerator", "pi", lambda address, _: create(address, seed=0, offset=0))
offer("curandSetPseudoRandomGeneratorSeed", "pu", lambda handle, seed: update(handle, seed=seed))
offer("curandSetGeneratorOffset", "pu", lambda handle, offset: update(handle, offset=offset))
offer("curandGenerateUniform", "ppu", _uniform)
offer("curandGenerateNormal", "ppuff", _normal)
offer("curandSetStream", "pp", take_stream)
