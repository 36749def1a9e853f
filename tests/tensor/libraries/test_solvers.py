import itertools
import math

import pytest
import torch

from ...support.checks import assert_same_bits
from ...support.data import F32
from ..support import F64, blank, draws, exact, laid_out, values
from .support import assert_near, assert_orthonormal_columns, definite, run_twice

pytestmark = pytest.mark.cuda_only
each_type = pytest.mark.parametrize("dtype", [F32, F64], ids=str)
SIDES = list(itertools.product([True, False], repeat=2))


def cases(*seed):
    """A source of choices, the leading axes, and two sizes."""
    for rng in draws(14, *seed):
        yield (
            rng,
            rng.choice([[], [], [3], [2, 2], [0]]),
            *rng.choices([0, 1, 2, 5, 17, 40, 140], k=2),
        )


def one_triangle(a, upper):
    return a + (
        torch.full_like(a, math.nan).tril(-1) if upper else torch.full_like(a, math.nan).triu(1)
    )


def both_ways(data, rng, function, *arguments, **options):
    """Its results, which are the same when they are given as `out`."""
    results = run_twice(function, *arguments, **options)
    several = isinstance(results, tuple)
    out = (
        tuple(blank(data, rng, each) for each in results) if several else blank(data, rng, results)
    )
    function(*arguments, **options, out=out)
    assert_same_bits(out, results)
    return results


@each_type
def test_cholesky(gk, data, dtype):
    for rng, stack, size, count in cases("cholesky", dtype):
        a, b, upper = (
            definite(stack, size, dtype),
            values([*stack, size, count], dtype),
            rng.random() < 0.5,
        )
        given = laid_out(data, rng, one_triangle(a, upper))
        factor, info = both_ways(data, rng, gk.tensor.cholesky_ex, given, upper=upper)
        assert_near(factor, torch.linalg.cholesky(exact(a), upper=upper))
        assert info.shape == tuple(stack) and not info.any()
        solved = both_ways(
            data, rng, gk.tensor.cholesky_solve, laid_out(data, rng, b), factor, upper
        )
        assert_near(exact(a) @ exact(solved), exact(b), dtype)


@each_type
def test_lu(gk, data, dtype):
    for rng, stack, rows, cols in cases("lu", dtype):
        a = values([*stack, rows, cols], dtype)
        factors, pivots, info = both_ways(data, rng, gk.tensor.lu_factor_ex, laid_out(data, rng, a))
        swaps, lower, upper = torch.lu_unpack(exact(factors), pivots.cpu())
        assert_near(swaps @ lower @ upper if a.numel() else exact(factors), exact(a), dtype)
        assert not info.any()


@each_type
@pytest.mark.parametrize(("left", "adjoint"), SIDES)
def test_lu_solve(gk, data, dtype, left, adjoint):
    for rng, stack, size, count in cases("lu_solve", dtype, left, adjoint):
        a = definite(stack, size, dtype).roll(1, -1)
        b = values([*stack, size, count] if left else [*stack, count, size], dtype)
        factors = [
            laid_out(data, rng, each.cpu()) for each in gk.tensor.lu_factor_ex(data.put(a))[:2]
        ]
        solved = both_ways(
            data,
            rng,
            gk.tensor.lu_solve,
            *factors,
            laid_out(data, rng, b),
            left=left,
            adjoint=adjoint,
        )
        a = exact(a.mT if adjoint else a)
        assert_near(a @ exact(solved) if left else exact(solved) @ a, exact(b), dtype)


@each_type
@pytest.mark.parametrize(("left", "transpose"), SIDES)
def test_qr(gk, data, dtype, left, transpose):
    for rng, stack, rows, cols in cases("qr", dtype, left, transpose):
        a = values([*stack, rows, cols], dtype)
        factors, tau = both_ways(data, rng, gk.tensor.geqrf, laid_out(data, rng, a))
        # Q @ R is a, and Q.T @ a is R. From the right, the same holds for their transposes.
        b, expected = factors.triu().cpu(), a
        if transpose == left:
            b, expected = expected, b
        if not left:
            b, expected = b.mT, expected.mT
        product = both_ways(
            data, rng, gk.tensor.ormqr, factors, tau, laid_out(data, rng, b), left, transpose
        )
        assert_near(product, exact(expected))


@each_type
@pytest.mark.parametrize("full", [True, False])
def test_svd(gk, data, dtype, full):
    for rng, stack, rows, cols in cases("svd", dtype, full):
        a, rank = laid_out(data, rng, values([*stack, rows, cols], dtype)), min(rows, cols)
        u, singular, vh, info = both_ways(data, rng, gk.tensor.svd_ex, a, full)
        expected = torch.linalg.svd(exact(a), full)
        assert (u.shape, vh.shape) == (expected.U.shape, expected.Vh.shape) and not info.any()
        assert_near(singular, expected.S)
        assert_near(gk.tensor.svd_ex(a, vectors=False)[1], expected.S)
        assert_near(
            exact(u[..., :rank] * singular[..., None, :]) @ exact(vh[..., :rank, :]),
            exact(a),
            dtype,
        )
        assert_orthonormal_columns(u)
        assert_orthonormal_columns(vh.mT)


@each_type
@pytest.mark.parametrize("triangle", "LU")
def test_eigh(gk, data, dtype, triangle):
    for rng, stack, size, _ in cases("eigh", dtype, triangle):
        a = definite(stack, size, dtype) - 2 * torch.eye(size)
        given = laid_out(data, rng, one_triangle(a, triangle == "U"))
        eigenvalues, vectors, info = both_ways(data, rng, gk.tensor.eigh_ex, given, triangle)
        assert not info.any()
        assert_near(eigenvalues, torch.linalg.eigvalsh(exact(a)))
        assert_near(
            gk.tensor.eigh_ex(given, triangle, vectors=False)[0], torch.linalg.eigvalsh(exact(a))
        )
        assert_near(exact(vectors * eigenvalues[..., None, :]) @ exact(vectors).mT, exact(a), dtype)
        assert_orthonormal_columns(vectors)


def test_the_status_names_the_matrix_and_the_row_that_failed(gk, data):
    a = torch.eye(5).repeat(3, 1, 1)
    a[1, 3, 3] = 0
    for function in gk.tensor.cholesky_ex, gk.tensor.lu_factor_ex:
        info = function(data.put(a))[-1]
        assert info.device.type == data.put(a).device.type and info.tolist() == [0, 4, 0]


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_in_place(gk, data, layout):
    a, b = definite([], 9, F32), values([9, 4], F32)
    factor, solved = data.put(a.clone(), layout), data.put(b.clone(), layout)
    gk.tensor.cholesky_ex(factor, out=(factor, data.indices(7)))
    gk.tensor.cholesky_solve(solved, factor, out=solved)
    assert_near(solved, torch.linalg.solve(exact(a), exact(b)))


def test_factors_and_right_hand_sides_broadcast(gk, data):
    a, b = definite([3, 1], 6, F32), values([2, 6, 4], F32)
    solved = gk.tensor.lu_solve(*gk.tensor.lu_factor_ex(data.put(a))[:2], data.put(b))
    assert_near(solved, torch.linalg.solve(exact(a), exact(b)))


@pytest.mark.memcheck
def test_wrong_pivots_stay_inside_the_matrix(gk, data):
    factors, b = data.put(definite([], 3, F32)), data.normal((3, 2), F32)
    assert_same_bits(
        gk.tensor.lu_solve(factors, data.indices([-5, 2**30, 3]), b),
        gk.tensor.lu_solve(factors, data.indices([1, 3, 3]), b),
    )
