import shutil

import pytest

from tools.manifest import ROOT

from .fake_hub import FakeHub
from .support import BACKEND, copy_listed_files, need, need_programs, tool


@pytest.fixture
def hub():
    with FakeHub() as server:
        yield server
        server.shutdown()


@pytest.fixture(scope="session")
def other_version(tmp_path_factory):
    """The build/ of a copy with only the listed files, whose package has one more name."""
    need_programs("g++")
    need((ROOT / ".cache" / "objects").is_dir(), "the objects of `make build`")
    project = copy_listed_files(tmp_path_factory.mktemp("other-version"))
    # An object is reused only if all the files that it was compiled from are in the copy.
    shutil.copytree(ROOT / ".cache" / "objects", project / ".cache" / "objects")
    with open(project / "torch-ext" / "gemm_kernels" / "__init__.py", "a") as file:
        file.write("OTHER_VERSION = True\n")
    tool("build", "--backend", BACKEND, cwd=project)
    return project / "build"
