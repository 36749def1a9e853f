"""Creates .venv: the tools of requirements.txt, and a torch that suits this machine."""

import shutil
import subprocess
import sys
import venv
from pathlib import Path

VENV = Path(".venv")
PYTHON = VENV / "bin" / "python"
OLDEST_TORCH = (2, 11)
TORCH = "torch==2.13.0"  # PyPI's Linux wheel is the CUDA 13 build


def has_gpu() -> bool:
    if shutil.which("nvidia-smi") is None:
        return False
    return "GPU" in subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout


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
    print("pip install", *arguments, flush=True)
    if subprocess.run([*command, *arguments]).returncode != 0:
        sys.exit("error: the set-up failed; PYTHON=python3 uses an environment of your own")


def main() -> None:
    if not PYTHON.exists():
        venv.create(VENV, with_pip=True, symlinks=True)
        if packages := usable_torch(has_gpu()):
            # Unlike --system-site-packages, this also reaches into another virtual environment.
            print(f"using the torch in {packages}")
            (next(VENV.glob("lib/*/site-packages")) / "outer.pth").write_text(f"{packages}\n")
    if subprocess.run([PYTHON, "-c", "import torch"], capture_output=True).returncode != 0:
        install(TORCH)
    install("-r", "requirements.txt")


if __name__ == "__main__":
    main()
