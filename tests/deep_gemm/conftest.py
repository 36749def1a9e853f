import pytest


@pytest.fixture
def ours(gk):
    yield gk.deep_gemm
    gk.deep_gemm.set_mk_alignment_for_contiguous_layout(128)
