"""Low-precision matrix products and mixture-of-experts layers."""

from . import _fakes, _tuning, deep_gemm  # noqa: F401
from ._activations import GatedActivation
from ._dense import gemm, linear
from ._expert_parallel import expert_parallel_moe
from ._grouped import grouped_gemm
from ._moe import moe
from ._planning import configure, plan
from ._quantized import Quantized, dequantize, quantize
from ._route import route

__all__ = [
    "GatedActivation",
    "Quantized",
    "configure",
    "deep_gemm",
    "dequantize",
    "expert_parallel_moe",
    "gemm",
    "grouped_gemm",
    "linear",
    "moe",
    "plan",
    "quantize",
    "route",
]
