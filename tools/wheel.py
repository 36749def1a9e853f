"""What goes into the wheel."""

import os
import platform

from . import templates
from .build import CORES, compiled
from .manifest import Manifest, ToolError
from .toolchain import default_backends

MANYLINUX = "manylinux_2_28"
WHEEL_ONLY = "torch-ext/wheel_only"


def wheel_tag() -> str:
    # tools/release.py sets the variable once the binaries have passed the check.
    return f"cp39-abi3-{os.environ.get('GEMM_KERNELS_PLATFORM', 'linux')}_{platform.machine()}"


def wheel_files(manifest: Manifest) -> dict[str, bytes]:
    """The package's contents: CUDA kernels where nvcc is found, and the C library under c/."""
    backend = os.environ.get("GEMM_KERNELS_BACKEND") or default_backends()[-1]
    if backend not in ("cpu", "cuda"):
        raise ToolError(f"GEMM_KERNELS_BACKEND is {backend!r}; it must be cpu or cuda")
    jobs = int(os.environ.get("MAX_JOBS", CORES))

    with compiled(manifest, "cpu", jobs) as cpu:
        files = {**manifest.package_files(), **cpu.extension_file()}
        files["_ops.py"] = templates.fill(templates.OPS_MODULE, cpu.id)
        c_library = cpu.c_library_files()
    files |= {path.name: path.read_bytes() for path in (manifest.root / WHEEL_ONLY).glob("*.py")}
    if backend == "cuda":
        with compiled(manifest, "cuda", jobs) as cuda:
            assert cuda.toolchain.cuda
            major = str(cuda.toolchain.cuda.version[0])
            files |= cuda.extension_file()
            files["_ops.py"] = templates.fill(
                templates.WHEEL_OPS_MODULE, cuda.id, cpu_id=cpu.id, cuda=major
            )
            c_library = cuda.c_library_files()
    return files | {f"c/{name}": contents for name, contents in c_library.items()}
