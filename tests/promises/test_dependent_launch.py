"""A kernel may start while the one before it runs, and must still see all that it writes."""

import pytest
import torch

from ..support import reference
from ..support.calls import hold_the_stream, offered
from ..support.checks import assert_exact, assert_same_bits, expect
from ..support.data import F32
from ..support.reference import E4M3

CALLS = offered("CALLS")

pytestmark = [pytest.mark.gpu, pytest.mark.raw_memory]

TURNS = 4


def torch_writer(gk, data, target, value):
    return lambda: target.copy_(value)


def gemm_writer(gk, data, target, value):
    """A long product of zeros plus `c`: it lets its successor start, and only then writes."""
    if not target.is_floating_point():
        return torch_writer(gk, data, target, value)
    width = next(width for width in (256, 64, 16, 8, 4, 2, 1) if target.numel() % width == 0)
    width = width if target.is_contiguous() else target.shape[-1]
    out, c = target.view(-1, width), value.reshape(-1, width).float()
    one = torch.ones(1, 1, device=data.device)
    a, b = (torch.zeros(rows, 2048, dtype=E4M3, device=data.device) for rows in out.shape)
    return lambda: gk.gemm((a, one), (b, one), c=c, out=out)


def run_back_to_back(steps):
    """In a graph, where no host time lies between the kernels."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = steps()
    graph.replay()
    torch.cuda.synchronize()
    return results


@pytest.mark.parametrize("writer", [torch_writer, gemm_writer])
@pytest.mark.parametrize("name", CALLS)
def test_the_kernel_before_writes_each_input_in_turn(gk, data, name, writer):
    call, other = CALLS[name](gk, data), CALLS[name](gk, data)
    writers, expected = [], []
    for target, new in zip(call.tensors, other.tensors, strict=True):
        for value in [new, target.clone()] * (TURNS // 2):
            writers.append(writer(gk, data, target, value))
            writers[-1]()
            torch.cuda.synchronize()
            expected.append(call())

    def steps():
        return [(write(), call())[1] for write in writers]

    assert_same_bits(run_back_to_back(steps), expected)
    hold_the_stream(5)
    assert_same_bits(steps(), expected)


@pytest.mark.parametrize("side", ["a", "b"])
@pytest.mark.parametrize("m", [1, 16, 64, 300])
def test_quantize_writes_an_operand_and_its_scales(gk, data, side, m):
    """Each operand takes the memory of the last, which the product before still reads."""
    shapes = {"a": (m, 2048), "b": (2048, 2048)}
    blocks = {"a": (1, 128), "b": (128, 128)}
    fixed = {name: gk.quantize(data.normal(shapes[name]), block=blocks[name]) for name in shapes}
    sources = [data.normal(shapes[side], spread=1 + turn) for turn in range(TURNS)]

    def step(source):
        return gk.gemm(*(fixed | {side: gk.quantize(source, block=blocks[side])}).values())

    with gk.configure(dependent_launch=False):
        expected = [step(source) for source in sources]
    assert_same_bits(run_back_to_back(lambda: [step(source) for source in sources]), expected)


@pytest.mark.parametrize("m", [1, 64, 300])
def test_products_accumulate_into_one_result(gk, data, m):
    a, b = data.exact((m, 1024)), data.exact((512, 1024), (128, 128))
    total = data.put(torch.zeros(m, 512))
    run_back_to_back(lambda: [gk.gemm(a, b, c=total, out=total) for _ in range(16)])
    assert_exact(total, 16 * expect(reference.gemm, a, b))


@pytest.mark.parametrize("m", [1, 64, 300])
def test_a_short_product_overwrites_what_a_long_one_wrote(gk, data, m):
    long = data.exact((m, 8192)), data.exact((128, 8192), (128, 128))
    short = data.exact((m, 128)), data.exact((128, 128), (128, 128))
    out = data.nans((m, 128), F32)
    run_back_to_back(lambda: [gk.gemm(*operands, out=out) for operands in (long, short)])
    assert_exact(out, expect(reference.gemm, *short))


@pytest.mark.parametrize("tokens", [1, 16, 600])
def test_a_stack_of_layers(gk, data, tokens):
    x, gate_up, down, _, _ = data.layer(tokens, 256, 128, experts=16, top_k=4)
    router, mixer = data.weight((16, 256)), data.weight((256, 256))

    def steps():
        hidden = x
        for _ in range(3):
            mixed = gk.linear(hidden, mixer)
            routing = gk.route(gk.linear(mixed, router), 4, scale=2.0)
            hidden = gk.moe(mixed, gate_up, down, *routing)
        return hidden

    with gk.configure(dependent_launch=False):
        expected = steps()
    assert expected.isfinite().all() and expected.any()
    assert_same_bits(run_back_to_back(steps), expected)


@pytest.mark.parametrize("tokens", [1, 16, 200])
def test_layers_whose_tile_tables_take_the_same_memory_in_turn(gk, data, tokens):
    """The second product reads its table before it waits, and must not see the last layer's."""
    x, gate_up, down, _, _ = data.layer(tokens, 256, 128, experts=32, top_k=2)
    routings = [data.routing(tokens, 32, 2) for _ in range(7)]
    with gk.configure(dependent_launch=False):
        expected = [gk.moe(x, gate_up, down, *routing) for routing in routings]
    results = run_back_to_back(lambda: [gk.moe(x, gate_up, down, *r) for r in 100 * routings])
    assert_same_bits(results, 100 * expected)
