"""Making, expanding and storing sparse weights."""

import io
import pickletools
import zipfile

import pytest
import torch

from ..support import reference
from ..support.checks import assert_exact, assert_same_bits, expect, values_of
from ..support.data import BF16, F16, F32, FLOATS, LAYOUTS, bits
from ..support.reference import E4M3
from .support import I8, TYPES, sparse_weight


def test_the_stored_form_is_as_documented(gk, data):
    weight = data.put(torch.tensor([[1, 0, 0, 2, 0, 3, 4, 0, 0, 0, 5, 0]], dtype=BF16))
    sparse = gk.sparsify_24(weight)
    assert sparse.data.tolist() == [[1, 2, 3, 4, 0, 5]]
    assert sparse.indices.tolist() == [[0b10_01_11_00, 0b10_00]]
    assert (sparse.shape, sparse.scale) == ((1, 12), None)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("shape", [(37, 172), (0, 8), (3, 0)], ids=str)
def test_a_pattern_survives_the_round_trip(gk, data, shape, dtype):
    _, dense = sparse_weight(gk, data, data.exact(shape, (32, 64), dtype))
    sparse = gk.sparsify_24(data.put(dense, "transposed"))
    assert sparse.data.dtype == dtype
    assert_exact(gk.dequantize(sparse, F32), expect(reference.real, dense))


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_dequantize(gk, data, layout, dtype):
    sparse, dense = sparse_weight(gk, data, data.exact((5, 1036), (1, 32), E4M3), layout)
    assert_exact(gk.dequantize(sparse, dtype), expect(reference.real, dense))


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_pruning_keeps_the_largest_and_of_equals_the_first(gk, data, dtype):
    weight = data.operand((50, 64), (1, None), dtype)
    groups = values_of(weight).cpu().double().view(50, 16, 4)
    ranks = groups.abs().argsort(dim=-1, descending=True, stable=True).argsort(-1)
    expected = expect(reference.real, weight) * (ranks < 2).view(50, 64)
    assert_exact(gk.dequantize(gk.sparsify_24(weight, prune=True), F32), expected)


def test_extreme_values_are_kept_and_a_negative_zero_is_zero(gk, data):
    floats = data.put(torch.tensor([[9, torch.nan, 8, -torch.inf, -0.0, -0.0, 1, 2]], dtype=F16))
    assert_same_bits(gk.sparsify_24(floats, prune=True).data, floats[:, [1, 3, 6, 7]])
    assert gk.sparsify_24(floats[:, 4:]).data.tolist() == [[1, 2]]
    integers = data.put(torch.tensor([[126, 127, 0, -128]], dtype=I8))
    assert gk.sparsify_24(integers, prune=True).data.tolist() == [[127, -128]]


def test_the_first_bad_group_is_named(gk, data):
    weight = torch.zeros(1030, 4096, dtype=I8)  # more than is taken at once
    weight[1027, 20:23] = weight[1027, 40:44] = weight[1029, :4] = 1
    with pytest.raises(ValueError, match=r"weight\[1027, 20:24\] has 3 .* prune=True"):
        gk.sparsify_24(data.put(weight))


@pytest.mark.parametrize("dtype", [BF16, E4M3, I8], ids=str)
def test_it_loads_in_safe_mode_and_moves(gk, data, dtype):
    sparse, _ = sparse_weight(gk, data, data.exact((8, 64), dtype=dtype))
    torch.save({"weight": sparse}, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)["weight"].to("cpu")
    assert type(loaded) is gk.Sparse24
    assert torch.equal(bits(loaded.data), bits(sparse.data.cpu()))
    assert_same_bits(gk.dequantize(loaded), gk.dequantize(sparse))
    with zipfile.ZipFile(file) as archive:
        (pickle,) = (archive.read(name) for name in archive.namelist() if name.endswith(".pkl"))
    assert f"{gk.__name__} Sparse24" in [word for _, word, _ in pickletools.genops(pickle)]


@pytest.mark.compile
@pytest.mark.parametrize("dtype", [BF16, I8], ids=str)
def test_pruning_compiles_and_a_sparse_weight_is_an_argument(gk, data, dtype):
    def function(x, weight, given):
        return gk.linear(x, gk.sparsify_24(weight, prune=True)), gk.linear(x, given)

    weight = data.weight((16, 72), dtype=dtype)
    arguments = data.normal((3, 72)), weight, gk.sparsify_24(weight, prune=True)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(*arguments), function(*arguments))
