"""Every compiled kernel, under every plan that the planner could pick for it."""

import pytest
import torch

from ..support import reference
from ..support.checks import MOE_TOLERANCE, TOLERANCES, assert_close, expect, need_hopper
from ..support.data import BF16, F16, F32, bits
from ..support.reference import E4M3, E5M2

pytestmark = pytest.mark.gpu

# Both operands' types and blocks. Together these reach the catalog's ungated kernels for floats.
KINDS = {
    "blocks": (E4M3, (1, 128), E4M3, (128, 128)),
    "blocks streamed": (E4M3, (1, 128), E4M3, (128, 128)),
    "rows": (E4M3, (1, 128), E4M3, (1, 128)),
    "rows streamed": (E4M3, (1, 128), E4M3, (1, 128)),
    "channels": (E4M3, (1, None), E4M3, (1, None)),
    "fine": (E4M3, (1, 32), E4M3, (64, 64)),
    "e4m3 e5m2": (E4M3, (1, 128), E5M2, (128, 128)),
    "e5m2 e4m3": (E5M2, (1, 128), E4M3, (128, 128)),
    "e5m2": (E5M2, (1, 64), E5M2, (1, 128)),
    "bf16": (BF16, None, BF16, None),
    "f16": (F16, None, F16, None),
    "bf16 transposed": (BF16, None, BF16, None),
    "f16 transposed": (F16, None, F16, None),
}
# K has a partial block, and is longer than one step of every unrolled main loop.
N, K = 424, 1168


def in_runs(scale):
    """In aligned runs along the rows, in memory that ends with the last scale."""
    rows, blocks = scale.shape[-2:]
    run = rows + -rows % 4
    strides = (run * blocks, 1, run)[-scale.dim() :]
    size = scale.numel() // rows * run - (run - rows)
    return scale.new_full([size], torch.nan).as_strided(scale.shape, strides).copy_(scale)


def operands(make, kind, a_shape, b_shape):
    a_type, a_block, b_type, b_block = KINDS[kind]
    a, b = make(a_shape, a_block, a_type), make(b_shape, b_block, b_type)
    if "streamed" in kind:
        a, b = (a[0], a[1].mT.contiguous().mT), (b[0], in_runs(b[1]))
    return a, b.mT.contiguous().mT if "transposed" in kind else b


def assert_all_plans_give(gk, plans, run, expected):
    """`run` writes into a result that is NaN before, and must hold `expected`'s bits after."""
    assert plans
    matches = []
    for plan in plans:
        out = torch.full_like(bits(expected), -1).view(expected.dtype)
        with gk._tuning.forced(plan):
            run(out)
        matches.append((bits(out) == bits(expected)).all())
    wrong = [plan for plan, ok in zip(plans, torch.stack(matches).tolist(), strict=True) if not ok]
    assert not wrong, f"{len(wrong)} of {len(plans)} plans are wrong: {wrong[:12]}"


@pytest.mark.parametrize("max_sms", [None, 2], ids=["one tile a block", "many tiles a block"])
@pytest.mark.parametrize("epilogue", ["none", "bias", "c", "odd", "in place"])
@pytest.mark.parametrize("m", [5, 333])
@pytest.mark.parametrize("kind", KINDS)
def test_dense(gk, data, kind, m, epilogue, max_sms):
    n = N + 1 if epilogue == "odd" else N
    a, b = operands(data.exact, kind, (m, K), (n, K))
    options = {} if epilogue == "none" else {"bias": data.integers([n]), "alpha": 0.5}
    if epilogue in ("c", "odd"):
        options |= {"c": data.integers((m, n), F32), "beta": 2.0, "activation": "relu"}
    if epilogue == "in place":
        options = {"c": data.integers((m, n), F32)}
    out_dtype = {"bias": F16, "c": F32, "in place": F32}.get(epilogue, BF16)
    expected = data.put((expect(reference.gemm, a, b, **options) + 0.0).to(out_dtype))
    # Only then do dense 16-bit products run on these kernels.
    options["batch_invariant"] = "16" in kind

    def run(out):
        in_place = {"c": out.copy_(options["c"])} if epilogue == "in place" else {}
        gk.gemm(a, b, out=out, **options | in_place)

    with gk.configure(max_sms=max_sms):
        plans = gk._tuning.candidates(a, b, batch_invariant=options["batch_invariant"])
        assert_all_plans_give(gk, plans, run, expected)


@pytest.mark.parametrize("max_sms", [None, 2])
@pytest.mark.parametrize("kind", [kind for kind in KINDS if "e5m2" not in kind])
def test_grouped(gk, data, kind, max_sms):
    ends = [0, 1, 20, 20, 290, 421]
    a, b = operands(data.exact, kind, (ends[-1], K), (len(ends), N, K))
    offsets = data.indices(ends)
    expected = data.put((expect(reference.grouped_gemm, a, b, ends) + 0.0).to(BF16))
    with gk.configure(max_sms=max_sms):
        plans = gk._tuning.candidates(a, b, offsets=offsets)
        assert_all_plans_give(
            gk, plans, lambda out: gk.grouped_gemm(a, b, offsets, out=out), expected
        )


@pytest.mark.memcheck
@pytest.mark.parametrize("max_sms", [None, 2])
@pytest.mark.parametrize(
    ("dtype", "block"),
    [
        *[(E4M3, (128, 128)), (E4M3, (1, 128)), (E4M3, (1, None)), (E5M2, (1, 32))],
        *[(torch.int8, (1, None)), (torch.int8, (1, 64))],
    ],
    ids=str,
)
def test_grouped_bytes_that_lie_as_k_by_n(gk, data, dtype, block, max_sms):
    ends = [0, 1, 20, 20, 290, 421]
    a = data.exact((ends[-1], K), (1, block[1]), dtype)
    b = data.put(data.exact((len(ends), N + 8, K), block, dtype), "transposed")
    offsets = data.indices(ends)
    expected = data.put((expect(reference.grouped_gemm, a, b, ends) + 0.0).to(F32))
    with gk.configure(max_sms=max_sms):
        plans = gk._tuning.candidates(a, b, offsets=offsets)
        assert all("transposed" in plan for plan in plans)
        assert_all_plans_give(
            gk, plans, lambda out: gk.grouped_gemm(a, b, offsets, out=out), expected
        )


@pytest.mark.parametrize("rows", [130, 131])
def test_each_batch_streams_its_own_scales(gk, data, rows):
    (values, scale), b = data.exact((3, rows, K)), data.exact((3, N, K), (128, 128))
    a = values, scale.permute(2, 0, 1).contiguous().permute(1, 2, 0)
    expected = data.put((reference.real(a) @ reference.real(b).mT + 0.0).to(BF16))
    counts = data.indices([rows] * 3)
    plans = gk._tuning.candidates(a, b, counts=counts)
    assert_all_plans_give(
        gk, plans, lambda out: gk.grouped_gemm(a, b, counts=counts, out=out), expected
    )


@pytest.mark.memcheck
@pytest.mark.parametrize("m", [129, 130, 259])
def test_streamed_scales_end_with_the_operand(gk, data, m):
    a, b = operands(data.exact, "rows streamed", (m, K), (m + 2, K))
    c = data.integers((m, m + 2), F32)
    expected = data.put((expect(reference.gemm, a, b, c=c) + 0.0).to(F32))
    plans = [plan for plan in gk._tuning.candidates(a, b) if "swapped" not in plan]
    assert_all_plans_give(gk, plans, lambda out: gk.gemm(a, b, c=c, out=out), expected)


@pytest.mark.memcheck
@pytest.mark.parametrize("out_dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("ks", [[256, 0, 128, 640], [128, 0, 256] * 90], ids=len)
def test_groups_in_series(gk, data, ks, out_dtype):
    m, n = (333, N) if len(ks) < 9 else (130, 136)
    a, b = (data.exact((rows, sum(ks))) for rows in (m, n))
    c = data.integers((len(ks), m, n), out_dtype)
    parts = zip(reference.real(a).split(ks, 1), reference.real(b).split(ks, 1), strict=True)
    sums = torch.stack([left @ right.T for left, right in parts])
    expected = data.put((sums + reference.real(c) + 0.0).to(out_dtype))
    flat = [
        (torch.cat([part.flatten() for part in bits(values).split(ks, 1)]).view(E4M3), scale)
        for values, scale in (a, b)
    ]

    def run(out):
        gk.deep_gemm.k_grouped_fp8_gemm_nt_contiguous(*flat, out.copy_(c), ks, None, out)

    plans = gk._tuning.candidates(a, b, batch_invariant=True)
    plans = [plan for plan in plans if "-128x1" in plan]
    assert_all_plans_give(gk, ["auto", *plans], run, expected)


@pytest.mark.parametrize("m", [1, 150])
@pytest.mark.parametrize("kind", KINDS)
def test_batch_invariant_plans_agree_to_the_bit(gk, data, kind, m):
    a, b = operands(data.operand, kind, (m, K), (N, K))
    for options in (
        {"out_dtype": F32},
        {"out_dtype": BF16, "bias": data.normal([N]), "alpha": 0.3},
    ):
        options["batch_invariant"] = True
        expected = gk.gemm(a, b, **options)
        plans = gk._tuning.candidates(a, b, batch_invariant=True)
        assert_all_plans_give(
            gk, plans, lambda out, o=options: gk.gemm(a, b, out=out, **o), expected
        )


@pytest.mark.memcheck
@pytest.mark.parametrize("m", [3, 13])
@pytest.mark.parametrize("kind", ["blocks", "rows", "channels"])
def test_relayed_sums_have_the_bits_of_unsplit_ones(gk, data, kind, m):
    need_hopper(gk, data)
    a, b = operands(data.operand, kind, (m, 5008), (136, 5008))
    options = {"out_dtype": F32, "batch_invariant": True}
    plans = gk._tuning.candidates(a, b, **options)
    with gk._tuning.forced(next(plan for plan in plans if "splits=1" in plan)):
        expected = gk.gemm(a, b, **options)
    assert_close(expected, reference.gemm(a, b), TOLERANCES[BF16])
    relayed = [plan for plan in plans if "relayed" in plan]
    assert_all_plans_give(gk, relayed, lambda out: gk.gemm(a, b, out=out, **options), expected)


@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("tokens", [3, 200])
@pytest.mark.parametrize("dtype", [E4M3, BF16], ids=str)
def test_gated(gk, data, dtype, tokens, batch_invariant):
    layer = data.layer(tokens, hidden=K, inner=320, experts=3, top_k=2, dtype=dtype)
    options = {"gate_up_bias": data.integers((3, 640)) / 4}
    expected = expect(reference.moe, *layer, **options)
    options["batch_invariant"] = batch_invariant
    usual = gk.moe(*layer, **options)
    # The portable kernels apply the gate in a pass of its own.
    plans = gk._tuning.moe_plans(*layer, **options)[1]
    plans = [plan for plan in plans if "gated" in plan or plan.startswith("portable")]
    assert plans
    for plan in plans:
        with gk._tuning.forced(f"{plan};auto"):
            result = gk.moe(*layer, **options)
        assert_close(result, expected, MOE_TOLERANCE)
        assert not batch_invariant or torch.equal(result, usual), plan
