"""What must hold wherever the wheel is installed."""

import shutil
from pathlib import Path

from .c_library import check_example, check_linkage
from .support import MAIN_JOB, run


def installed_package(python):
    return next(python.parents[1].glob("lib/*/site-packages/gemm_kernels"))


def check_installation(python, folder, device):
    run(python, "-c", f"{MAIN_JOB}\nimport gemm_kernels\nmain_job(gemm_kernels, {device!r})")
    assert (installed_package(python) / "py.typed").is_file()

    report = run(python, "-m", "gemm_kernels", cwd=folder)
    assert f"_gemm_kernels_{device}_" in report
    assert "self-check: passed" in report

    # An engine's build copies the C library out.
    prefix = run(python, "-m", "gemm_kernels", "--c-prefix", cwd=folder).splitlines()[-1]
    copied = shutil.copytree(Path(prefix), folder / "third_party")
    check_linkage(copied)
    check_example(copied, folder / "example")
