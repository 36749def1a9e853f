"""cuBLAS, for its batched factorisations and solves."""

import torch

from .calling import create, memory, numbers, offer, require_stream, store, take_stream
from .matrices import MOST_IN_BATCH, listed


def _offer_solvers(prefix, dtype):
    def getrf(handle, n, a, lda, pivots, info, count):
        require_stream(handle)
        a = listed(a, dtype, count, n, n, lda)
        results = a, memory(pivots, torch.int32, [count, n]), memory(info, torch.int32, [count])
        for result, value in zip(results, torch.linalg.lu_factor_ex(a.double()), strict=True):
            result.copy_(value)

    def geqrf(handle, m, n, a, lda, tau, info, count):
        require_stream(handle)
        a, tau = listed(a, dtype, count, m, n, lda), listed(tau, dtype, count, 1, min(m, n), 1)
        for result, value in zip((a, tau[:, 0]), torch.geqrf(a.double()), strict=True):
            result.copy_(value)
        store(info, 0)

    def sides(handle, a, lda, b, ldb, n, columns, count):
        require_stream(handle)
        assert columns <= 8 * MOST_IN_BATCH
        return listed(a, dtype, count, n, n, lda).double(), listed(b, dtype, count, n, columns, ldb)

    def getrs(handle, transposes, n, columns, a, lda, pivots, b, ldb, info, count):
        a, b = sides(handle, a, lda, b, ldb, n, columns, count)
        pivots = memory(pivots, torch.int32, [count, n])
        b.copy_(torch.linalg.lu_solve(a, pivots, b.double(), adjoint=bool(transposes)))
        store(info, 0)

    def trsm(handle, right, upper, transposes, unit, m, n, alpha, a, lda, b, ldb, count):
        assert not right and not unit and numbers(alpha, 1, dtype) == [1]
        a, b = sides(handle, a, lda, b, ldb, m, n, count)
        a = a.mT if transposes else a
        b.copy_(torch.linalg.solve_triangular(a, b.double(), upper=upper != transposes))

    for function, kinds in [
        (getrf, "pipippi"),
        (geqrf, "piipippi"),
        (getrs, "piiipippipi"),
        (trsm, "piiiiiippipii"),
    ]:
        offer(f"{prefix}{function.__name__}Batched", kinds, function)


_offer_solvers("cublasS", torch.float32)
_offer_solvers("cublasD", torch.float64)
offer("cublasCreate_v2", "p", create)
offer("cublasSetStream_v2", "pp", take_stream)
