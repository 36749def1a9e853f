"""Fixtures and markers. A test that takes `data` or `device` runs on each back end."""

import ctypes
import fcntl
import os
import shutil
import zlib

import pytest
import torch

from tools import emulator
from tools.load import load_package

from .support.data import Data

MARKERS = {
    "memcheck": "a small ragged case, to run under compute-sanitizer",
    "cuda_only": "has no CPU back end, but runs on the emulator",
    "huge": "needs many GB; such tests run one at a time",
    "compile": "uses torch.compile",
    "raw_memory": "new tensors are not filled with NaN, so no fill kernel runs between two calls",
}


M_PERTURB = -6


def pytest_addoption(parser):
    parser.addoption("--emulated", action="store_true", help="see docs/internals/emulator.md")


def pytest_configure(config):
    if config.getoption("emulated") and config.args_source != config.ArgsSource.ARGS:
        families = (emulator.BUILD / "families.txt").read_text().split()
        config.args[:] = [str(config.rootpath / "tests" / family) for family in families]
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # a pool takes longer to start
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    if "PYTEST_XDIST_WORKER" in os.environ:
        workers = int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
        torch.set_num_threads(max(1, min(2, torch.get_num_threads() // workers)))
        # For child processes too, whose idle threads would spin on the other workers' cores.
        os.environ.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))


def pytest_generate_tests(metafunc):
    """A test marked `gpu` gets only the CUDA back end."""
    if "device" in metafunc.fixturenames:
        devices = [pytest.param("cuda", marks=pytest.mark.gpu)]
        if not metafunc.definition.get_closest_marker("gpu"):
            cuda_only = metafunc.definition.get_closest_marker("cuda_only")
            if metafunc.config.getoption("emulated"):
                devices = ["hopper"] if cuda_only else ["hopper", "portable"]
            elif not cuda_only:
                devices.insert(0, pytest.param("cpu"))
        metafunc.parametrize("device", devices, indirect=True)


def is_worth_emulating(item):
    markers = {marker.name for marker in item.iter_markers()}
    return "device" in item.fixturenames and not markers & {"gpu", "huge", "compile"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("emulated"):
        items[:] = filter(is_worth_emulating, items)
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.get_closest_marker("huge") and config.pluginmanager.hasplugin("xdist"):
            item.add_marker(pytest.mark.xdist_group("huge"))


@pytest.fixture(scope="session")
def gk(request):
    emulated = request.config.getoption("emulated")
    return load_package("cpu", emulator.BUILD) if emulated else load_package()


@pytest.fixture(scope="session")
def made_once(tmp_path_factory):
    """`made_once(name, fill)` is a folder that the first worker to ask has called `fill` on."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    def folder_of(name, fill):
        folder, ready = shared / name, shared / f"{name}.ready"
        with open(shared / f"{name}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not ready.exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                fill(folder)
                ready.touch()
        return folder

    return folder_of


def fill_new_tensors_with_nan(fill):
    torch.use_deterministic_algorithms(fill, warn_only=True)
    # That misses the CPU tensors that an extension makes. glibc fills with the inverted low byte.
    ctypes.CDLL(None).mallopt(M_PERTURB, 0x100 if fill else 0)


@pytest.fixture
def device(request, monkeypatch):
    """Meanwhile NaN fills every new tensor: results and scratch memory alike."""
    markers = {marker.name for marker in request.node.iter_markers()}
    fill_new_tensors_with_nan(not markers & {"raw_memory", "compile"})
    emulated = request.param in ("hopper", "portable")
    if emulated:
        monkeypatch.setenv("GEMM_KERNELS_PORTABLE", str(int(request.param == "portable")))
    yield "cpu" if emulated else request.param
    fill_new_tensors_with_nan(False)
    if request.param == "cuda":
        torch.cuda.synchronize()  # so that a fault is charged to the test that caused it


@pytest.fixture
def data(request, device):
    """Random inputs, seeded by the test's name."""
    torch.manual_seed(zlib.crc32(request.node.originalname.encode()))
    return Data(device)


@pytest.fixture(autouse=True)
def one_huge_test_at_a_time(request, tmp_path_factory):
    if not request.node.get_closest_marker("huge"):
        yield
        return
    with open(tmp_path_factory.getbasetemp().parent / "huge.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        torch.cuda.empty_cache()
