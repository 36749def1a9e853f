"""Every compiled instance can be reached, and on a GPU gives the reference's result."""

from dataclasses import replace

import pytest
import torch

from tools import sources

from ...support import reference
from ...support.checks import assert_close, assert_exact, check_moe, expect, need_hopper
from ...support.data import BF16, F32
from ...support.formats import I32, integers, packed, random_codes, random_zero_points
from ...support.reference import E4M3
from .catalog import entries, instance_reached

both_catalogs = pytest.mark.parametrize("portable", [False, True], ids=["hopper", "portable"])


@both_catalogs
def test_every_instance_is_reached_by_its_name(planner, portable):
    catalog = entries(planner, portable)
    assert len(catalog) == (
        planner.library.portable_count() if portable else len(planner.instances)
    )
    assert [entry for entry in catalog if instance_reached(planner, entry) != entry.index] == []


@both_catalogs
def test_a_product_that_an_instance_cannot_serve_does_not_reach_it(planner, portable):
    for entry in entries(planner, portable):
        assert instance_reached(planner, replace(entry, transposed=not entry.transposed)) == -1


def test_a_changed_hopper_instance_recompiles_one_shard():
    def all_includes(name):
        return {name}.union(*map(all_includes, direct[name]))

    direct = {name: sources.includes(name) for name in sources.source_files()}
    kernels = {name: all_includes(name) for name in direct if name.endswith(".cu")}
    shards = [name for name in direct if "/gemm/plan/shards/" in name]
    assert shards
    for shard in shards:
        assert len([name for name, used in kernels.items() if shard in used]) == 1, shard


def plans_of(entry, candidates):
    plans = sorted({plan for plan in candidates if plan.split()[0] == entry.name})
    assert plans, "the product does not reach it"
    return plans


def weights_for(gk, data, entry, shape):
    format = entry.weight_type.removeprefix("packed ")
    codes, levels = random_codes(shape, format)
    in_fp8 = entry.token_type == "float8_e4m3fn"
    scale = 2.0 ** torch.randint(-2, 2, reference.scale_shape(shape, entry.blocks[1]))
    parts = {"scale": scale.to(getattr(torch, entry.scales))}
    if "uint" in format:
        parts["zero_point"] = random_zero_points(scale.shape, format)
        levels = levels - reference.spread(parts["zero_point"], shape)
    values = (levels * reference.spread(scale, shape)).to(
        BF16 if in_fp8 else getattr(torch, entry.token_type)
    )
    weight = packed(
        gk, data, codes, format, "transposed" if entry.transposed else "contiguous", **parts
    )
    return replace(weight, compute_dtype=E4M3 if in_fp8 else None), values


def operand(gk, data, shape, type_name, block, layout="contiguous"):
    """For the kernel, and for the reference."""
    if block is None and "int" in type_name:
        known = integers(gk, data, shape, type_name, layout)
        return known.operand, known.values
    exact = data.put(data.exact(shape, block, getattr(torch, type_name)), layout)
    return exact, exact


def check_product(gk, data, entry):
    m, n, k = entry.shape
    in_fp8 = entry.is_packed and "float8" in entry.token_type
    a, a_values = operand(
        gk, data, (m, k), "bfloat16" if in_fp8 else entry.token_type, entry.blocks[0]
    )
    multiply, exact, options = gk.gemm, reference.gemm, {}
    if "relayed" in entry.name:
        options["batch_invariant"] = True
    if entry.is_packed:
        b, b_values = weights_for(gk, data, entry, (n, k))
        if in_fp8:  # with 7 as each row's largest value, the cast of `a` is exact
            a = a_values = data.integers((m, k)).index_fill(1, data.indices([0]).long(), 7)
    elif entry.transposed:  # bytes are read that way in grouped products only
        b, b_values = operand(gk, data, (2, n, k), entry.weight_type, entry.blocks[1], "transposed")
        multiply, exact = gk.grouped_gemm, lambda a, b: reference.grouped_gemm(a, b, [7, m])
        options["offsets"] = data.indices([7, m])
    else:
        b, b_values = operand(gk, data, (n, k), entry.weight_type, entry.blocks[1])
    expected = expect(exact, a_values, b_values)
    out_dtype = I32 if "int" in entry.token_type and not entry.scales else F32
    compare = assert_close if entry.weight_type in ("nf4", "packed e4m3") else assert_exact

    for plan in plans_of(entry, gk._tuning.candidates(a, b, out_dtype=out_dtype, **options)):
        out = data.nans((m, n), out_dtype)
        with gk._tuning.forced(plan):
            assert gk.plan(a, b, out=out, **options) == plan
            multiply(a, b, out=out, **options)
        compare(out, expected)


def check_gated(gk, data, entry):
    _, inner, hidden = entry.shape
    layer = data.layer(
        40, hidden, inner, experts=3, top_k=2, dtype=getattr(torch, entry.token_type)
    )
    for plan in plans_of(entry, gk._tuning.moe_plans(*layer)[1]):
        with gk._tuning.forced(f"{plan};auto"):
            assert plan in gk._tuning.moe_plans(*layer)[0]
            check_moe(gk, *layer)


@pytest.mark.gpu
@both_catalogs
def test_every_instance_runs(gk, data, planner, portable):
    if not portable:
        need_hopper(gk, data)
    failures = []
    for entry in entries(planner, portable):
        try:
            # Any forced plan also keeps 16-bit products from cuBLASLt.
            with gk._tuning.forced("portable" if portable else "auto"):
                (check_gated if entry.gated else check_product)(gk, data, entry)
        except AssertionError as error:
            failures.append(f"{entry.name}: {error}")
    assert not failures, "\n".join(failures)
