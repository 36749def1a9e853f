import pytest

from .fake_hub import FakeHub
from .support import BACKEND, copy_built_project, tool


@pytest.fixture
def hub():
    with FakeHub() as server:
        yield server
        server.shutdown()


@pytest.fixture(scope="session")
def other_version(made_once):
    """The build/ of a copy with only the listed files, whose package has one more name."""

    def build(project):
        copy_built_project(project)
        with open(project / "torch-ext" / "gemm_kernels" / "__init__.py", "a") as file:
            file.write("OTHER_VERSION = True\n")
        tool("build", "--backend", BACKEND, cwd=project)

    return made_once("other-version", build) / "build"
