"""2:4 weights made without the package's `sparsify_24`, from the documented form alone."""

import torch
import torch.nn.functional as F

from ..support import reference
from ..support.checks import assert_exact, assert_gaps_untouched, expect, values_of
from ..support.data import BF16, F16, F32, bits
from ..support.reference import E4M3, E5M2

I8 = torch.int8
TYPES = [BF16, F16, E4M3, E5M2, I8]
_PAIRS = torch.tensor([[0, 1], [0, 2], [0, 3], [1, 2], [1, 3], [2, 3]])


def packed_places(places):
    """`places` is `[N, K / 2]`."""
    fours = F.pad(places, (0, -places.shape[1] % 4))
    fours = fours.view(len(places), fours.shape[1] // 4, 4)
    return (fours * torch.tensor([1, 4, 16, 64])).sum(-1).to(torch.uint8)


def thinned(values):
    """Two random elements of each four, their indices, and the matrix with zeros for the rest."""
    n, k = values.shape
    places = _PAIRS[torch.randint(6, (n, k // 4))].flatten(1)
    columns = places + torch.arange(k // 2) // 2 * 4
    kept = bits(values).gather(1, columns)
    whole = torch.zeros_like(bits(values)).scatter(1, columns, kept)
    return kept.view(values.dtype), packed_places(places), whole.view(values.dtype)


def sparse_weight(gk, data, dense, layout="contiguous"):
    """Thins an operand. Gives the `Sparse24`, and the dense operand that it stands for."""
    values, scale = (dense, None) if isinstance(dense, torch.Tensor) else dense
    kept, indices, whole = thinned(values.cpu())
    parts = (kept, indices) if scale is None else (kept, indices, scale.cpu())
    sparse = gk.Sparse24(*data.put(parts, layout))
    return sparse, data.put(whole) if scale is None else (data.put(whole), scale)


def exact_pair(gk, data, shape, dtype, blocks=((1, None), (1, None)), scale_type=F32):
    """`a`, a sparse `b`, and that as a dense operand."""
    m, n, k = shape
    a = data.exact((m, k), blocks[0], dtype, scale_type)
    return a, *sparse_weight(gk, data, data.exact((n, k), blocks[1], dtype, scale_type))


def check(gk, data, a, b, dense, dtype=F32, layout="contiguous", compare=assert_exact, **options):
    out = data.nans((*values_of(a).shape[:-1], b.shape[0]), dtype, layout)
    assert gk.gemm(a, b, out=out, **options) is out
    compare(out, expect(reference.gemm, a, dense, **options))
    if layout != "contiguous":
        assert_gaps_untouched(out)
