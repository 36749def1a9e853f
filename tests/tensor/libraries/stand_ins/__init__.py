"""What the emulator has for NVIDIA's libraries: their manuals' rules, computed by torch on the CPU.

Each does the worst that its manual allows, such as destroying an input or all of the workspace.
"""

from . import cublas, cudnn, cufft, curand, cusolver
from .calling import CALLS, ENVIRONMENT

__all__ = ["CALLS", "ENVIRONMENT", "cublas", "cudnn", "cufft", "curand", "cusolver"]
