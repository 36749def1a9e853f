"""`sample` draws from the distribution that its filters leave."""

import math

import pytest
import torch

from ..support.checks import assert_same_bits
from ..support.data import F32, FLOATS, LAYOUTS
from .support import DRAWS, assert_distributed


def probabilities(logits, temperature=1.0, top_k=None, top_p=None, min_p=None):
    """Of one row. Equal logits are kept or dropped together."""
    logits = logits.cpu().double() / temperature
    if top_k:
        logits[logits < logits.topk(min(top_k, len(logits))).values[-1]] = -math.inf
    if top_p is not None:
        above = (logits.softmax(0) * (logits > logits[:, None])).sum(1)
        logits[(above >= top_p) & (logits < logits.max())] = -math.inf
    if min_p:
        logits[logits.softmax(0) < min_p * logits.softmax(0).max()] = -math.inf
    return logits.softmax(0)


SETTINGS = [
    {},
    {"temperature": 0.5},
    {"temperature": 3.0, "top_k": 5},
    {"top_k": 1000},
    {"top_p": 0.7},
    {"top_p": 0.0},
    {"min_p": 0.1},
    {"temperature": 2.0, "top_k": 12, "top_p": 0.8, "min_p": 0.3},
]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_the_distribution(gk, data, dtype, settings):
    logits = data.normal([40], dtype, 1.5)
    logits[[0, 17, 39]] = -math.inf
    ids = gk.sample(logits.expand(DRAWS, -1), **settings)
    assert ids.dtype == torch.int64
    assert_distributed(ids, probabilities(logits, **settings))


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_transformers_keeps_the_same_words(settings):
    torch.manual_seed(0)
    transformers, logits = pytest.importorskip("transformers"), torch.randn(1, 40).double()
    warpers = {
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    theirs = logits
    for name, value in settings.items():
        theirs = warpers[name](value)(None, theirs)
    torch.testing.assert_close(probabilities(logits[0], **settings), theirs[0].softmax(0))


def test_each_row_has_its_own_settings(gk, data):
    logits, defaults = data.normal([40], F32, 1.5), {"temperature": 1.0, "top_k": 0}
    rows = [defaults | {"top_p": 1.0, "min_p": 0.0} | settings for settings in SETTINGS]
    settings = {
        name: data.put(torch.tensor([row[name] for row in rows]).repeat(DRAWS), "stepped")
        for name in rows[0]
    }
    ids = gk.sample(logits.expand(DRAWS * len(rows), -1), **settings).view(DRAWS, -1)
    for own, row in zip(ids.T, SETTINGS, strict=True):
        assert_distributed(own, probabilities(logits, **row))


@pytest.mark.parametrize("settings", [{"top_k": 2}, {"top_p": 0.5}], ids=str)
def test_equal_logits_are_kept_together(gk, data, settings):
    logits = data.put(torch.tensor([0.0, -1.0, 0.5, -0.0, 0.0]))
    expected = probabilities(logits, top_k=4)
    assert_distributed(gk.sample(logits.expand(DRAWS, -1), **settings), expected)


@pytest.mark.memcheck
@pytest.mark.parametrize("words", [1, 2, 16, 17, 513, 4096, 151_936])
def test_temperature_0_gives_the_first_largest(gk, data, words):
    logits = data.integers((5, words))
    logits[1, -1] = 4
    assert torch.equal(gk.sample(logits, temperature=0).cpu(), logits.cpu().argmax(1))
    assert gk.sample(logits[1], top_k=1) == words - 1


def test_a_whole_vocabulary(gk, data):
    logits = data.normal([151_936], F32, 3.0)
    best = logits.cpu().topk(50)
    expected = torch.zeros(len(logits), dtype=torch.float64)
    expected[best.indices] = probabilities(best.values, top_p=0.9)
    assert_distributed(gk.sample(logits.expand(64, -1), top_k=50, top_p=0.9), expected)


def kept_masses(logits, temperature=1.0, top_k=None, top_p=None):
    """By a sort, for rows too long for `probabilities`."""
    ordered = logits.sort(descending=True).values
    least = ordered[top_k - 1] if top_k else -math.inf
    if top_p:
        sums = (ordered[ordered >= least] / temperature).softmax(0).cumsum(0)
        least = ordered[(sums < top_p).sum()]
    return (logits.where(logits >= least, -math.inf) / temperature).softmax(0)


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("rows", "words"), [(1, 151_936), (3, 50_257), (20, 50_264), (70, 40_000)])
@pytest.mark.parametrize(
    "settings",
    [{}, {"top_k": 3}, {"top_k": 25_000, "temperature": 30.0}, {"top_k": 50, "top_p": 0.6}],
    ids=str,
)
def test_long_rows_draw_where_their_random_bits_say(gk, data, dtype, rows, words, settings):
    logits, generator = data.normal((rows, words), dtype, 3.0), torch.Generator(data.device)
    logits[::2] -= 20
    logits[1::3] = logits[1::3].clamp(max=4).round()  # many are equal
    ids = gk.sample(logits, **settings, generator=generator.manual_seed(1)).tolist()
    bits = torch.randint(1 << 53, [rows], generator=generator.manual_seed(1), device=data.device)
    for row, word, point in zip(
        logits.cpu().double(), ids, bits.cpu().double() / 2**53, strict=True
    ):
        masses = kept_masses(row, **settings)
        assert masses[word] > 0 and -1e-6 < point - masses[:word].sum() < masses[word] + 1e-6


@pytest.mark.memcheck
@pytest.mark.parametrize("settings", [*SETTINGS, {"temperature": math.inf}], ids=str)
def test_logits_that_are_not_finite(gk, data, settings):
    nan, inf = math.nan, math.inf
    rows = [[nan] * 3, [-inf] * 3, [nan, -inf, -1e38], [1e38, inf, nan]]
    ids = gk.sample(data.put(torch.tensor(rows).repeat(20, 1)), **settings)
    assert ids.tolist() == [0, 0, 2, 1] * 20


@pytest.mark.memcheck
@pytest.mark.parametrize("name", ["temperature", "top_k", "top_p", "min_p"])
def test_any_setting_on_the_device_gives_a_possible_word(gk, data, name):
    wrong = [-5, 2**62, -(2**63), 0] if name == "top_k" else [-5.0, math.nan, math.inf, -math.inf]
    logits = data.put(torch.tensor([-math.inf, 1.0, 0.0, -math.inf]).repeat(40, 1))
    ids = gk.sample(logits, **{name: data.put(torch.tensor(wrong * 10))})
    assert set(ids.tolist()) <= {1, 2}


@pytest.mark.memcheck
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_generator_repeats_its_draws_with_any_strides(gk, data, layout):
    logits, generator = data.normal((33, 700)), torch.Generator(data.device)
    moved, state = data.put(logits.cpu(), layout), torch.get_rng_state()
    first = gk.sample(logits, top_p=0.9, generator=generator.manual_seed(3))
    assert not torch.equal(gk.sample(logits, top_p=0.9, generator=generator), first)
    assert_same_bits(gk.sample(moved, top_p=0.9, generator=generator.manual_seed(3)), first)
    assert torch.equal(torch.get_rng_state(), state)


def test_no_rows(gk, data):
    assert gk.sample(data.normal((0, 9))).shape == (0,)


@pytest.mark.compile
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_draws_are_fresh(gk, data, backend):
    logits = data.normal([40], F32)
    function = torch.compile(lambda x: gk.sample(x, top_k=9), fullgraph=True, backend=backend)
    first, second = (function(logits.expand(DRAWS, -1)) for _ in range(2))
    assert not torch.equal(first, second)
    assert_distributed(second, probabilities(logits, top_k=9))


@pytest.mark.gpu
def test_each_replay_of_a_graph_draws_afresh(gk, data):
    logits, graph, draws = data.normal([40], F32), torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        ids = gk.sample(logits.expand(DRAWS // 100, -1))
    for _ in range(100):
        graph.replay()
        draws.append(ids.clone())
    assert_distributed(torch.cat(draws), probabilities(logits))
