"""Low-precision matrix products and mixture-of-experts layers."""

from . import _fakes, _tuning, deep_gemm, layers, pickled  # noqa: F401
from ._activations import GatedActivation
from ._dense import gemm, linear
from ._einsum import einsum
from ._expert_parallel import expert_parallel_moe
from ._four_bit import quantize_packed, stack_experts
from ._fused import quantize_gated, quantize_layer_norm, quantize_rms_norm
from ._grouped import grouped_gemm
from ._importers import from_awq, from_gptq, from_mxfp4, from_nf4
from ._models.convert import convert_model
from ._models.finegrained import matmul_2d, matmul_batched, matmul_grouped
from ._models.modules import FP8Experts, FP8Linear
from ._models.patch import patch_model
from ._models.survey import ModelReport
from ._moe import moe
from ._packed import Packed, pack, unpack
from ._planning import configure, plan
from ._quantized import Quantized, dequantize, quantize
from ._route import route

__all__ = [
    "FP8Experts",
    "FP8Linear",
    "GatedActivation",
    "ModelReport",
    "Packed",
    "Quantized",
    "configure",
    "convert_model",
    "deep_gemm",
    "dequantize",
    "einsum",
    "expert_parallel_moe",
    "from_awq",
    "from_gptq",
    "from_mxfp4",
    "from_nf4",
    "gemm",
    "grouped_gemm",
    "layers",
    "linear",
    "matmul_2d",
    "matmul_batched",
    "matmul_grouped",
    "moe",
    "pack",
    "patch_model",
    "pickled",
    "plan",
    "quantize",
    "quantize_gated",
    "quantize_layer_norm",
    "quantize_packed",
    "quantize_rms_norm",
    "route",
    "stack_experts",
    "unpack",
]
