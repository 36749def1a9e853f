import pytest


@pytest.fixture(autouse=True)
def cpu_only(request):
    """CUDA refuses these formats, which the test with "refused_on_cuda" in its name checks."""
    on_cuda = "device" in request.fixturenames and request.getfixturevalue("device") == "cuda"
    if on_cuda and "refused_on_cuda" not in request.node.name:
        pytest.skip("integer and packed formats run on the CPU only")
