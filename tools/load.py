"""Loads the package from the variants that `make build` wrote."""

import functools
import importlib.util
import json
import platform
import re
import sys
from pathlib import Path
from types import ModuleType

import torch

BUILD = Path(__file__).resolve().parent.parent / "build"
MODULES = {"nvidia-cutlass-dsl": "cutlass"}  # dependencies that are imported by another name


def find_variant(backend: str, build: Path = BUILD) -> Path:
    """For CUDA, the newest variant of torch's major release that is not newer than torch's."""
    pattern = "cpu"
    if backend == "cuda":
        if torch.version.cuda is None:
            raise RuntimeError(f"torch {torch.__version__} was built without CUDA")
        major, minor = torch.version.cuda.split(".")[:2]
        pattern = f"cu{major}[0-{minor}]"
    name = re.compile(rf"torch-stable-abi\d+-{pattern}-{platform.machine()}-linux")
    built = sorted(path.parent for path in build.glob("*/metadata.json"))
    if suitable := [folder for folder in built if name.fullmatch(folder.name)]:
        return suitable[-1]
    compiler = f" with the nvcc of CUDA {torch.version.cuda}" if backend == "cuda" else ""
    raise FileNotFoundError(
        f"{build} holds {[folder.name for folder in built]}, and no {backend} variant "
        f"for torch {torch.__version__}: run `make build`{compiler}"
    )


@functools.cache
def load_package(backend: str | None = None, build: Path = BUILD) -> ModuleType:
    """The CUDA variant where torch sees a GPU, else the CPU variant. Both take CPU tensors."""
    backend = backend or ("cuda" if torch.cuda.is_available() else "cpu")
    folder = find_variant(backend, build)
    metadata = json.loads((folder / "metadata.json").read_text())
    needed = ["kernels", *(MODULES.get(name, name) for name in metadata["python-depends"])]
    if all(importlib.util.find_spec(name) for name in needed):
        import kernels

        package: ModuleType = kernels.get_local_kernel(build, backend=backend)
        return package
    return sys.modules.get(metadata["id"]) or _import_folder(metadata["id"], folder)


def _import_folder(name: str, folder: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, folder / "__init__.py")
    assert spec and spec.loader
    package = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(package)
    except BaseException:
        del sys.modules[name]
        raise
    return package
