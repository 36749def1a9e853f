"""Stacks of matrices, which take the libraries' batched forms."""

import importlib

import pytest
import torch

from ...support.checks import assert_same_bits
from ...support.data import F32
from ..support import F64, exact, values
from .support import assert_near, assert_orthonormal_columns, definite

pytestmark = pytest.mark.cuda_only
# The second is more than one batch. With the third, the workspace limits a batch of `eigh_ex`.
each_stack = pytest.mark.parametrize(("count", "size"), [(9, 5), (65535 + 2, 2), (1031, 8)])
each_type = pytest.mark.parametrize("dtype", [F32, F64], ids=str)


@each_type
@each_stack
@pytest.mark.parametrize("upper", [False, True])
def test_cholesky(gk, data, dtype, count, size, upper):
    a = definite([count], size, dtype)
    factor, info = gk.tensor.cholesky_ex(data.put(a), upper=upper)
    assert_near(factor, torch.linalg.cholesky(exact(a), upper=upper))
    assert not info.any()
    for columns in (1, 3):
        b = values([count, size, columns], dtype)
        solved = gk.tensor.cholesky_solve(data.put(b), factor, upper)
        assert_near(exact(a) @ exact(solved), exact(b), dtype)


@each_type
@each_stack
@pytest.mark.parametrize("adjoint", [False, True])
def test_lu(gk, data, dtype, count, size, adjoint):
    a, b = definite([count], size, dtype), values([count, size, 3], dtype)
    a[::2] = a[::2].roll(1, -1)  # so that neighbours differ in their pivots
    factors, pivots, info = gk.tensor.lu_factor_ex(data.put(a))
    solved = gk.tensor.lu_solve(factors, pivots, data.put(b), adjoint=adjoint)
    assert_near(exact(a.mT if adjoint else a) @ exact(solved), exact(b), dtype)
    assert not info.any()


@each_type
@each_stack
def test_qr(gk, data, dtype, count, size):
    a = values([count, size + 1, size], dtype)
    factors, tau = map(exact, gk.tensor.geqrf(data.put(a)))
    assert_near(torch.ormqr(factors, tau, factors.triu()), exact(a), dtype)


@each_type
@each_stack
@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("wide", [False, True])
def test_svd(gk, data, dtype, count, size, full, wide):
    a = values([count, size, size + 1] if wide else [count, size + 1, size], dtype)
    u, singular, vh, info = gk.tensor.svd_ex(data.put(a), full)
    assert_near(exact(u[..., :size] * singular[:, None]) @ exact(vh[:, :size]), exact(a), dtype)
    assert_near(gk.tensor.svd_ex(data.put(a), vectors=False)[1], torch.linalg.svdvals(exact(a)))
    assert_orthonormal_columns(u)
    assert_orthonormal_columns(vh.mT)
    assert not info.any()


@each_type
@pytest.mark.parametrize(("count", "size"), [(9, 5), (65535 + 2, 2), (1031, 8), (1, 513)])
def test_eigh(gk, data, dtype, count, size):
    a = definite([count], size, dtype)
    eigenvalues, vectors, info = gk.tensor.eigh_ex(data.put(a))
    assert_near(exact(vectors * eigenvalues[:, None]) @ exact(vectors).mT, exact(a), dtype)
    assert not info.any()


def test_the_status_of_a_later_batch(gk, data):
    a = torch.eye(2).repeat(65535 + 3, 1, 1)
    a[-2, 1, 1] = 0
    for function in gk.tensor.cholesky_ex, gk.tensor.lu_factor_ex:
        info = function(data.put(a))[-1].cpu()
        assert info.nonzero().tolist() == [[65536]] and info[65536] == 2


def test_more_right_hand_sides_than_a_batched_solve_takes(gk, data):
    a, b = definite([2], 2, F32), values([2, 2, 8 * 65535 + 1], F32)
    factor, lu = gk.tensor.cholesky_ex(data.put(a))[0], gk.tensor.lu_factor_ex(data.put(a))[:2]
    for solved in (
        gk.tensor.cholesky_solve(data.put(b), factor),
        gk.tensor.lu_solve(*lu, data.put(b)),
    ):
        assert_near(exact(a) @ exact(solved), exact(b), F32)


def test_a_stack_is_one_call(gk, data, calls):
    t, a = gk.tensor, data.put(definite([40], 6, F32))
    factor = t.cholesky_ex(a)[0]
    t.cholesky_solve(a[..., :1], factor), t.cholesky_solve(a, factor)
    t.lu_solve(*t.lu_factor_ex(a)[:2], a), t.geqrf(a), t.svd_ex(a), t.eigh_ex(a)
    assert {name: count for name, count in calls.items() if name.endswith("Batched")} == {
        **{f"cusolverDn{name}Batched": 1 for name in ("Spotrf", "Spotrs", "Sgesvdj", "Xsyev")},
        **{f"cublasS{name}Batched": 1 for name in ("getrf", "getrs", "geqrf")},
        "cublasStrsmBatched": 2,
    }


def test_a_batch_invariant_call_takes_one_matrix_at_a_time(gk, data, calls):
    """C callers can ask for that, and the binding's op passes the choice on."""
    ops = importlib.import_module(f"{gk.__name__}._ops").ops
    mode = importlib.import_module(f"{gk.__name__}.tensor._shared").mode_of(1, None, True)
    factor, b = data.put(definite([12], 6, F32).tril()), data.normal((12, 6, 3), F32)
    solved = ops.apply_factors(factor, None, None, b, mode)
    assert calls["cusolverDnSpotrs"] == 12
    assert_same_bits(solved[5], gk.tensor.cholesky_solve(b[5], factor[5]))
