import pytest

from . import stand_ins


@pytest.fixture(autouse=True)
def stand_ins_for_the_emulator(monkeypatch):
    for name, value in stand_ins.ENVIRONMENT.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def calls(device):
    """How often this test has called each of the libraries' functions."""
    if device == "cuda":
        pytest.skip("only the stand-ins count calls")
    stand_ins.CALLS.clear()
    return stand_ins.CALLS
