"""`fp8_mqa_logits`, against float64."""

import pytest
import torch

from ..support.checks import assert_close, assert_gaps_untouched, assert_same_bits, assert_untouched
from ..support.data import F32, FLOATS, LAYOUTS
from ..support.reference import E4M3
from .support import all_logits, assert_logits, keys, queries, within


def ranges(data, tokens, count):
    """Some are empty, and some end before they start."""
    starts = torch.randint(count // 2 + 1, (tokens,))
    return data.put((starts.int(), torch.randint(count // 3, count + 1, (tokens,)).int()))


def check(gk, q, kv, weights, starts, ends, **options):
    result = gk.deep_gemm.fp8_fp4_mqa_logits((q, None), kv, weights, starts, ends, **options)
    expected = within(all_logits(q, kv, weights), starts, ends)
    assert_logits(result, expected, options.get("clean_logits", True))
    return result


@pytest.mark.memcheck
@pytest.mark.parametrize(
    "heads, size",
    [(64, 128), (32, 128), (32, 64), (64, 32), (1, 16), (20, 80), (72, 112), (256, 128)],
)
def test_heads_on_tensor_cores(gk, data, heads, size):
    tokens = 3 if heads > 128 else 19
    q, weights = queries(data, tokens, heads, size)
    check(gk, q, keys(data, 333, size), weights, *ranges(data, tokens, 333))


@pytest.mark.memcheck
@pytest.mark.parametrize("heads, size", [(3, 7), (2, 144), (257, 16), (0, 16), (2, 0)])
def test_other_heads(gk, data, heads, size):
    q, weights = queries(data, 3, heads, size)
    check(gk, q, keys(data, 270, size), weights, *ranges(data, 3, 270))


@pytest.mark.parametrize("tokens, count", [(0, 5), (5, 0), (0, 0), (1, 1)])
def test_few_or_none(gk, data, tokens, count):
    q, weights = queries(data, tokens, 32, 128)
    ends = data.indices([3] * tokens)
    check(gk, q, keys(data, count, 128), weights, 0 * ends, ends)


@pytest.mark.parametrize("max_sms", [None, 1, 3])
def test_a_causal_prefill_of_normal_values(gk, data, max_sms):
    (q, weights), kv = queries(data, 21, 64, 128, exact=False), keys(data, 900, 128, exact=False)
    ends = data.put(torch.arange(880, 901).int())
    with gk.configure(max_sms=max_sms):
        result = gk.deep_gemm.fp8_mqa_logits(q, kv, weights, 0 * ends, ends)
    expected = within(all_logits(q, kv, weights), 0 * ends, ends)
    assert torch.equal(result.cpu().isinf(), expected.isinf())
    assert_close(result.nan_to_num(neginf=0), expected.nan_to_num(neginf=0))
    alone = gk.deep_gemm.fp8_mqa_logits(q[5:6], kv, weights[5:6], ends[5:6] - 700, ends[5:6])
    assert_same_bits(alone[0, 185:], result[5, 185:])


@pytest.mark.parametrize("max_sms", [None, 2])
def test_more_groups_than_a_block_has_threads(gk, data, max_sms):
    q, weights = queries(data, 4200, 1, 16)
    ends = torch.zeros(4200).long()
    ends[torch.randint(4200, (12,))] = torch.randint(70, (12,))
    ends[-1] = 70
    with gk.configure(max_sms=max_sms):
        check(gk, q, keys(data, 70, 16), weights, *data.put((0 * ends, ends)), clean_logits=False)


@pytest.mark.parametrize("logits_dtype", FLOATS, ids=str)
@pytest.mark.parametrize("weights_dtype", FLOATS, ids=str)
def test_types(gk, data, logits_dtype, weights_dtype):
    q, weights = queries(data, 3, 8, 32)
    given = q, keys(data, 70, 32), weights.to(weights_dtype), *ranges(data, 3, 70)
    result = check(gk, *given, logits_dtype=logits_dtype)
    assert result.dtype == logits_dtype and result.stride(0) * logits_dtype.itemsize % 1024 == 0


@pytest.mark.memcheck
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(gk, data, layout):
    (q, weights), (values, scale) = queries(data, 5, 16, 48), keys(data, 90, 48)
    check(gk, *data.put((q, (values, scale[:, None]), weights, *ranges(data, 5, 90)), layout))


@pytest.mark.memcheck
@pytest.mark.parametrize("size", [32, 5])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_wrong_ranges_are_clamped(gk, data, dtype, size):
    least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    starts = data.indices([least, -3, most, 100, 7, 0], dtype)
    ends = data.indices([most, 9, most, 200, least, -1], dtype)
    q, weights = queries(data, 6, 8, size)
    check(gk, q, keys(data, 100, size), weights, starts, ends)


@pytest.mark.memcheck
@pytest.mark.parametrize("size", [32, 5])
@pytest.mark.parametrize("columns", [40, 256, 500])
def test_rows_that_begin_at_their_first_key(gk, data, columns, size):
    (q, weights), kv = queries(data, 4, 8, size), keys(data, 400, size)
    starts, ends = data.indices([0, 37, 390, 90]), data.indices([400, 300, 999, 20])
    result = gk.deep_gemm.fp8_mqa_logits(q, kv, weights, starts, ends, max_seqlen_k=columns)
    whole = within(all_logits(q, kv, weights), starts, ends)
    whole = torch.nn.functional.pad(whole, (0, columns), value=-torch.inf)
    rows = [row[start:][:columns] for row, start in zip(whole, starts.tolist(), strict=True)]
    assert_logits(result, torch.stack(rows))


@pytest.mark.parametrize("size", [32, 5])
def test_nan_reaches_its_own_row_or_column(gk, data, size):
    (q, weights), kv = queries(data, 4, 8, size), keys(data, 70, size)
    q[1, 3, 2] = kv[0][66, 0] = torch.tensor(torch.nan).to(E4M3)
    starts, ends = data.indices([0] * 4), data.indices([70, 70, 70, 66])
    result = gk.deep_gemm.fp8_mqa_logits(q, kv, weights, starts, ends)
    expected = within(all_logits(q, kv, weights), starts, ends)
    assert expected.isnan().sum() == 72
    torch.testing.assert_close(result.cpu().double(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.memcheck
@pytest.mark.parametrize("size", [32, 5])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_core_writes_only_the_ranges_of_any_out(gk, data, layout, size):
    (q, weights), kv = queries(data, 5, 8, size), keys(data, 100, size)
    (starts, ends), out = ranges(data, 5, 100), data.nans((5, 77), F32, layout)
    gk._indexer.logits.LOGITS.write(out, q, *kv, weights, starts, ends, 0, 0)
    expected = within(all_logits(q, kv, weights), starts, ends)[:, :77]
    assert_logits(out, expected, clean=False)
    assert_untouched(out.cpu()[expected.isinf()])
    assert_gaps_untouched(out)


@pytest.mark.compile
def test_one_graph_serves_every_length(gk, data):
    torch.compiler.reset()
    function = gk.deep_gemm.fp8_mqa_logits
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager", dynamic=True)
    for turn, (tokens, count) in enumerate([(3, 40), (5, 300)]):
        q, weights = queries(data, tokens, 8, 32)
        given = q, keys(data, count, 32), weights, *ranges(data, tokens, count)
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            assert_same_bits(compiled(*given), function(*given))
