import pytest

from . import stand_ins


@pytest.fixture(autouse=True)
def stand_ins_for_the_emulator(monkeypatch):
    for name, value in stand_ins.ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
