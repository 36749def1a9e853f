"""The decoding suites: their checks catch wrong results, and their peers get the same problem."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks import peers_attention
from benchmarks.peers_read import PLAIN_READ, plain_read, share_of_read
from benchmarks.peers_sampling import Filters
from benchmarks.results import OURS, Row
from benchmarks.suites.attention import Step, attention_check, operands
from benchmarks.suites.base import Bench
from benchmarks.suites.sampling import draw_check, kept_words
from benchmarks.timing import Outcome


@pytest.fixture
def bench(gk):
    return Bench(gk, "cpu", smoke=True)


def test_attention_that_misses_one_key_is_wrong(bench):
    step, _ = operands(bench, Step(3, 100, spread="uniform"))
    check = attention_check(step)
    arguments = (step.q, *step.cache(0), step.page_table)
    check(bench.gk.paged_attention(*arguments, step.lengths))
    with pytest.raises(AssertionError, match="wrong result"):
        check(bench.gk.paged_attention(*arguments, step.lengths - 1))


def test_page_lists_hold_each_page_once_and_every_key(bench):
    case = Step(5, 96, spread="uniform")
    step, memory = operands(bench, case)
    starts, pages, last = peers_attention.page_lists(step)
    assert sorted(pages.tolist()) == list(range(memory.shape[1]))
    assert torch.equal(pages[starts[:-1]], step.page_table[:, 0])
    assert ((starts.diff() - 1) * case.page_size + last).tolist() == case.lengths()


@pytest.mark.parametrize("options", [{}, {"tokens": 4}, {"heads_first": True}])
def test_cudnn_is_asked_for_the_same_attention_on_contiguous_memory(bench, monkeypatch, options):
    monkeypatch.setattr(peers_attention, "sdpa_kernel", lambda _: sdpa_kernel(SDPBackend.MATH))
    step, memory = operands(bench, Step(2, 48, **options))
    unpaged = step.unpaged()
    keys = unpaged.cache(0)[0].transpose(1, 2)
    assert keys.is_contiguous() and keys.data_ptr() == memory.data_ptr()
    contender = peers_attention.cudnn(unpaged, attention_check(unpaged))
    contender.check(contender.run(0))


def test_the_plain_read_is_a_fact_and_no_peer():
    times = {OURS: 4.0, "peer": 8.0} | dict(zip(plain_read(torch.ones(8192)), (3, 2), strict=True))
    row = Row("", "", 1, {name: Outcome(time) for name, time in times.items()}, ["peer"])
    assert (row.speed(), row.times()[PLAIN_READ]) == (2.0, 2)
    assert list(share_of_read(row).values()) == [0.5]


@pytest.mark.parametrize(
    ("filters", "kept"),
    [
        (Filters(1.0), [0, 1, 2, 3, 4]),
        (Filters(1.0, top_k=3), [0, 1, 2, 4]),
        (Filters(1.0, top_p=0.55), [1, 4]),
        (Filters(0.5, top_p=0.55), [1]),
        (Filters(1.0, top_k=2, top_p=0.55), [1]),
        (Filters(1.0, min_p=0.3), [1, 4]),
    ],
)
def test_only_words_that_pass_the_filters_may_be_drawn(filters, kept):
    logits = torch.tensor([[0.1, 0.5, 0.1, 0.05, 0.25]]).log()
    assert kept_words(logits, filters)[0].nonzero().flatten().tolist() == kept
    check = draw_check(logits, filters)
    check(torch.tensor(kept[:1]))
    for word in set(range(-1, 6)) - set(kept):
        with pytest.raises(AssertionError, match="wrong result"):
            check(torch.tensor([word]))
