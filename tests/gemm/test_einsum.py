"""`einsum`, against einops in float64."""

import contextlib
import random

import einops
import pytest
import torch

from ..support import reference
from ..support.checks import assert_close, assert_exact, assert_same_bits, expect, kernels_of
from ..support.data import BF16, F16, F32, FLOATS, SCALE_TYPES
from ..support.reference import E4M3, E5M2

PER_HEAD = "batch head k, head n k -> batch head n"


def contracted(a, b, pattern):
    return einops.einsum(reference.real(a), reference.real(b), pattern)


def random_pattern(rng, depths):
    """The pattern and both shapes. Up to two axes play each part, in any order."""
    sizes = {}

    def axes(part, choices):
        named = {f"{part}{i}": rng.choice(choices) for i in range(rng.choice([0, 1, 1, 2]))}
        sizes.update(named)
        return list(named)

    batch, rows = axes("head", [1, 2, 3]), axes("m", [1, 2, 5, 33])
    cols, depth = axes("n", [1, 3, 8, 40]), axes("k", depths)
    parts = [batch + rows + depth, batch + cols + depth, batch + rows + cols]
    for part in parts:
        if rng.random() < 0.6:
            rng.shuffle(part)
    a, b, out = map(" ".join, parts)
    return f"{a}, {b} -> {out}", *([sizes[name] for name in part] for part in parts[:2])


def shuffled_in_memory(rng, tensor):
    order = rng.sample(range(tensor.dim()), tensor.dim())
    return tensor.permute(order).contiguous().permute([order.index(i) for i in range(len(order))])


@pytest.mark.parametrize("seed", range(6))
def test_random_patterns_of_plain_floats(gk, data, seed):
    rng = random.Random(seed)
    for _ in range(25):
        pattern, *shapes = random_pattern(rng, [1, 3, 16, 24])
        dtype = rng.choice(FLOATS)
        a, b = (shuffled_in_memory(rng, data.integers(shape, dtype)) for shape in shapes)
        invariant = dtype != F32 and rng.random() < 0.5
        result = gk.einsum(a, b, pattern, batch_invariant=invariant)
        assert result.dtype == dtype, pattern
        assert_exact(result, expect(contracted, a, b, pattern))


def random_scaled(data, rng, shape):
    """An exact operand, and for each of its elements the number of its scale."""
    block = rng.choice([1, 32, 128, None]), rng.choice([1, 32, 64, 128, 128, None, None])
    counts = reference.scale_shape([1, 1, *shape], block)[2:] if rng.random() < 0.9 else ()
    scale = 2.0 ** torch.randint(-2, 3, counts)
    numbers = reference.spread(torch.arange(scale.numel()).view(counts), shape).expand(shape)
    values = shuffled_in_memory(rng, data.integers(shape, rng.choice([E4M3, E4M3, E5M2])))
    return (values, data.put(scale.to(rng.choice(SCALE_TYPES)))), numbers


def cuts_blocks(numbers, names, summed):
    """Whether, with the summed axes in this order, a scale changes within a run of 32."""
    others = " ".join(name for name in names if name not in summed)
    rows = einops.rearrange(numbers, f"{' '.join(names)} -> ({others}) ({' '.join(summed)})")
    return any((run != run[:, :1]).any() for run in rows.split(32, dim=1))


@pytest.mark.parametrize("seed", range(6))
def test_random_patterns_of_fp8_are_exact_or_refused_for_cutting_blocks(gk, data, seed):
    rng, outcomes = random.Random(seed), set()
    for _ in range(40):
        pattern, *shapes = random_pattern(rng, [2, 32, 64, 96, 136])
        (a, a_numbers), (b, b_numbers) = (random_scaled(data, rng, shape) for shape in shapes)
        a_names, b_names = (part.split() for part in pattern.split("->")[0].split(","))
        refused = all(
            cuts_blocks(a_numbers, a_names, summed) or cuts_blocks(b_numbers, b_names, summed)
            for summed in ([n for n in names if n[0] == "k"] for names in (a_names, b_names))
        )
        outcomes.add(refused)
        refusal = pytest.raises(ValueError, match="would cut across the scale blocks")
        with refusal if refused else contextlib.nullcontext():
            result = gk.einsum(a, b, pattern, out_dtype=F32)
        if not refused:
            expected = expect(contracted, a, b, pattern)
            assert (result.cpu() - expected.cpu()).abs().max() <= 2e-4 * expected.abs().max()
    assert outcomes == {False, True}


@pytest.mark.parametrize(
    ("pattern", "a_shape", "b_shape"),
    [
        ("... k, n k -> ... n", (2, 3, 16), (5, 16)),
        ("... k, n k -> ... n", (16,), (5, 16)),
        ("... m k, ... k n -> ... m n", (2, 3, 4, 16), (3, 16, 5)),
        ("m ..., n ... -> n m", (4, 2, 8), (5, 2, 8)),
        (PER_HEAD, (0, 3, 16), (3, 8, 16)),
        (PER_HEAD, (2, 0, 16), (0, 8, 16)),
        (PER_HEAD, (2, 3, 0), (3, 8, 0)),
        (PER_HEAD, (2, 3, 16), (3, 0, 16)),
        (PER_HEAD, (2, 70_000, 8), (70_000, 1, 8)),
    ],
)
@pytest.mark.parametrize("dtype", [BF16, E4M3])
def test_ellipses_and_extreme_sizes(gk, data, pattern, a_shape, b_shape, dtype):
    a, b = data.integers(a_shape, dtype), data.integers(b_shape, dtype)
    assert_exact(gk.einsum(a, b, pattern), expect(contracted, a, b, pattern))


@pytest.mark.memcheck
@pytest.mark.parametrize("batch", [1, 19, 300])
@pytest.mark.parametrize(("dtype", "invariant"), [(BF16, False), (BF16, True), (E4M3, False)])
def test_the_projections_of_latent_attention(gk, data, batch, dtype, invariant):
    """Both weights are views of one matrix, and the queries are a part of each head."""
    heads, width, latent = 5, 128, 256
    weight = data.weight((heads, 2 * width, latent), dtype=dtype)
    if dtype == BF16:
        keys, values = weight.split(width, dim=1)
        queries = data.normal((batch, heads, width + 64))[..., :width]
    else:
        keys, values = zip(weight[0].split(width, 1), weight[1].split(1, 1), strict=True)
        queries = data.operand((batch, heads, width))
    for a, b, pattern in [
        (queries, keys, "batch head k, head k n -> batch head n"),
        (data.operand((batch, heads, latent), dtype=dtype), values, PER_HEAD),
    ]:
        result = gk.einsum(a, b, pattern, batch_invariant=invariant)
        assert result.is_contiguous()
        assert_close(result, expect(contracted, a, b, pattern))


@pytest.mark.parametrize("dtype", [BF16, E4M3])
def test_the_per_head_product_copies_nothing(gk, data, dtype):
    a, b = data.operand((16, 4, 256), dtype=dtype), data.weight((4, 128, 256), dtype=dtype)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        gk.einsum(a, b, PER_HEAD)
    names = [event.name.split("::")[-1] for event in profile.events()]
    assert names.count("batched_gemm_out") == 1 and not {"copy_", "clone"} & set(names)


@pytest.mark.gpu
@pytest.mark.raw_memory
@pytest.mark.parametrize("dtype", [BF16, E4M3])
def test_the_per_head_product_is_one_launch(gk, data, dtype):
    a, b = data.operand((16, 16, 512), dtype=dtype), data.weight((16, 128, 512), dtype=dtype)
    gk.einsum(a, b, PER_HEAD)
    assert len(kernels_of(lambda: gk.einsum(a, b, PER_HEAD))) == 1


@pytest.mark.parametrize("dtype", [BF16, E4M3])
def test_a_row_keeps_its_bits_if_asked(gk, data, dtype):
    x, weight = data.normal((200, 3, 1024)), data.weight((3, 128, 1024), dtype=dtype)
    one, many = (gk.einsum(rows, weight, PER_HEAD, batch_invariant=True) for rows in (x[:1], x))
    assert_same_bits(one, many[:1])


@pytest.mark.parametrize("block", [(128, 128), (1, 32), (1, None)])
def test_a_plain_operand_is_quantised_in_the_blocks_of_the_other(gk, data, block):
    x, weight = data.normal((7, 3, 256), F16), data.weight((3, 136, 256), block)
    expected = expect(contracted, reference.quantize(x, block=(1, block[1])), weight, PER_HEAD)
    swapped = "head n k, batch head k -> batch head n"
    for result in (gk.einsum(x, weight, PER_HEAD), gk.einsum(weight, x, swapped)):
        assert result.dtype == F16
        assert_close(result, expected)


@pytest.mark.compile
def test_one_compiled_graph_serves_every_batch(gk, data):
    weight = data.weight((3, 128, 256))

    def project(x):
        merged = gk.einsum(gk.quantize(x), weight, "... head k, head n k -> ... n")
        return merged, gk.einsum(x, weight, "... head k, head n k -> ... head n")

    torch.compiler.reset()
    compiled = torch.compile(project, fullgraph=True, backend="aot_eager")
    for turn, batch in enumerate([5, 2, 131]):
        x = data.normal((batch, 2, 3, 256))
        torch._dynamo.mark_dynamic(x, 0)
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            assert_same_bits(compiled(x), project(x))


@pytest.mark.parametrize(
    ("pattern", "reason"),
    [
        ("m k, n k", "two operands and a result"),
        ("m k, n k, n -> m", "two operands and a result"),
        ("mk,nk->mn", "names 1 axes of a, which has 2"),
        ("m k, ... j n k -> m n", "names 3 axes of b, which has 2"),
        ("m (k j), n k -> m n", "no parentheses or numbers"),
        ("m 64, n k -> m n", "no parentheses or numbers"),
        ("m 1, n k -> m n", "no parentheses or numbers"),
        ("m k!, n k -> m n", "einops cannot read 'm k!'"),
        ("k k, n k -> n", "repeats 'k'"),
        ("m k, n k -> m", "sums 'n' within one operand"),
        ("m k, n k -> m n z", "neither operand has the result's axis 'z'"),
        ("m k, n k -> ... m n", "neither operand does"),
        ("k m, n k -> m n", "axis 'k' has size 4 in a and 64 in b"),
    ],
)
def test_a_pattern_that_is_no_product_is_refused_with_the_reason(gk, data, pattern, reason):
    with pytest.raises(ValueError, match=reason):
        gk.einsum(data.normal((4, 64)), data.normal((8, 64)), pattern)


def test_bad_operands_are_named(gk, data):
    x, (values, scale), pattern = data.normal((4, 256)), data.operand((4, 256)), "m k, n k -> m n"
    for error, message, arguments in [
        (TypeError, "the pattern comes last", (pattern, x, x)),
        (TypeError, "pattern has type Tensor", (x, x, x)),
        (TypeError, "b has dtype float16 and a has bfloat16", (x, x.half(), pattern)),
        (TypeError, "b has dtype bfloat16 and a scale", (x, (x, scale), pattern)),
        (TypeError, r"a\.scale has type float", ((values, 1.0), values, pattern)),
        (ValueError, r"b\.scale has shape \[3, 2\]", (x, (values, scale[:3]), pattern)),
        (ValueError, r"b\.scale has shape \[2\]", (x, (values, scale[0]), pattern)),
        (ValueError, "over 'm' would cut .* of a", ((values, scale), values, "m k, m n -> k n")),
    ]:
        with pytest.raises(error, match=message):
            gk.einsum(*arguments)
