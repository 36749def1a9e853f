import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--from-scratch",
        action="store_true",
        help="let CMake and pip each compile every source for every GPU",
    )


@pytest.fixture
def from_scratch(request):
    return request.config.getoption("--from-scratch")
