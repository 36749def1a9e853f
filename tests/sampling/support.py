"""A test of a distribution."""

import torch

DRAWS = 20_000


def assert_distributed(ids, probabilities):
    """No impossible word is drawn, and each count is within five deviations and three draws."""
    counts = torch.bincount(ids.cpu(), minlength=len(probabilities))
    expected = len(ids) * probabilities.cpu().double()
    assert not counts[expected == 0].any()
    excess = (counts - expected).abs() - 5 * (expected * (1 - expected / len(ids))).sqrt() - 3
    worst = excess.argmax()
    assert excess[worst] <= 0, f"word {worst} came {counts[worst]} times, not {expected[worst]:.0f}"
