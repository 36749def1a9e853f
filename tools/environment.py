"""Creates .venv: requirements.txt, and a torch and an nvcc that suit this machine."""

from __future__ import annotations

import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

VENV = Path(".venv")
PYTHON = VENV / "bin" / "python"
OLDEST_TORCH = (2, 11)
TORCH = "torch==2.13.0"  # PyPI's Linux wheel is the CUDA 13 build
DEQUANTIZERS = "requirements-dequantizers.txt"


def output_of(*command: str | Path) -> str:
    """Empty if the program is missing or fails."""
    if shutil.which(command[0]) is None:
        return ""
    done = subprocess.run(command, capture_output=True, text=True)
    return done.stdout.strip() if done.returncode == 0 else ""


def usable_torch(gpu: bool) -> Path | None:
    """The folder in which this Python finds a torch that will do."""
    try:
        import torch
    except (ImportError, OSError):
        return None
    version = tuple(int(part) for part in torch.__version__.split(".")[:2])
    if version < OLDEST_TORCH or (gpu and not torch.cuda.is_available()):
        return None
    return Path(torch.__file__).parent.parent


def install(*arguments: str) -> None:
    command = [str(PYTHON), "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    if not sys.dont_write_bytecode:
        command.append("--no-compile")  # Python will compile the few modules that get imported
    print("pip install", *arguments, flush=True)
    if subprocess.run([*command, *arguments]).returncode != 0:
        sys.exit("error: the set-up failed; PYTHON=python3 uses an environment of your own")


def matching_toolkit(torch_cuda: str, nvcc_banner: str) -> str | None:
    """What to install if this nvcc's variant would not load beside a torch of that CUDA release."""
    major, minor = torch_cuda.split(".")[:2]
    if re.search(rf"release {major}\.[0-{minor}]\b", nvcc_banner):
        return None
    # PyPI has a whole nvcc from CUDA 13 on.
    return f"cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]=={major}.{minor}.*" if major == "13" else None


def main() -> None:
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("error: the set-up needs Python 3.10 or later, as torch 2.11 does")
    gpu = "GPU" in output_of("nvidia-smi", "-L")
    if not output_of(PYTHON, "-m", "pip", "--version"):
        venv.create(VENV, with_pip=True, symlinks=True)
        if packages := usable_torch(gpu):
            # Unlike --system-site-packages, this also reaches into another virtual environment.
            print(f"using the torch in {packages}")
            (next(VENV.glob("lib/*/site-packages")) / "outer.pth").write_text(f"{packages}\n")
    ask_cuda = [str(PYTHON), "-c", "import torch; print(torch.version.cuda)"]
    if not output_of(*ask_cuda):
        install(TORCH)
    install("-r", "requirements.txt")
    install("--no-deps", "--upgrade", "--target", str(VENV / "dequantizers"), "-r", DEQUANTIZERS)

    if gpu and (torch_cuda := output_of(*ask_cuda)) != "None":
        banner = output_of("nvcc", "--version") or output_of(
            "/usr/local/cuda/bin/nvcc", "--version"
        )
        if toolkit := matching_toolkit(torch_cuda, banner):
            install("--upgrade", "--target", str(VENV / "cuda"), toolkit)


if __name__ == "__main__":
    main()
