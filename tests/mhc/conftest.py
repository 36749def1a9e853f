import importlib

import pytest


@pytest.fixture
def ops(gk):
    return importlib.import_module(f"{gk.__name__}._ops").ops
