"""Low-precision matrix products and mixture-of-experts layers."""

from . import _tuning, deep_gemm, flash_attn, layers, mamba, pickled, tensor  # noqa: F401
from ._attention.full import attention
from ._attention.merge import merge_attention
from ._attention.paged import append_kv, paged_attention, rope_append
from ._attention.ring import ring_attention
from ._attention.rope import rope
from ._base.settings import configure
from ._gemm.dense import gemm
from ._gemm.einsum import einsum
from ._gemm.grouped import grouped_gemm
from ._gemm.linear import linear
from ._gemm.planning import plan
from ._mhc.connections import mhc_post, mhc_pre
from ._models.checkpoints.loader import from_pretrained
from ._models.convert import convert_model
from ._models.expand import dequantize_model
from ._models.finegrained import matmul_2d, matmul_batched, matmul_grouped
from ._models.fusion.fuse import fuse_model
from ._models.modules import FP8Experts, FP8Linear, QuantizedExperts, QuantizedLinear
from ._models.patch import patch_model
from ._models.survey import ModelReport
from ._moe.expert_parallel import expert_parallel_moe
from ._moe.layer import moe
from ._moe.route import route
from ._quantize.activations import GatedActivation
from ._quantize.four_bit import quantize_packed, stack_experts
from ._quantize.fused import quantize_gated, quantize_layer_norm, quantize_rms_norm
from ._quantize.importers import from_awq, from_gptq, from_mxfp4, from_nf4
from ._quantize.norms import layer_norm, rms_norm
from ._quantize.packed import Packed, pack, unpack
from ._quantize.quantized import Quantized, dequantize, quantize
from ._quantize.sparse import Sparse24
from ._quantize.sparsify import sparsify_24
from ._sampling.draws import sample, verify_draft

__all__ = [
    "FP8Experts",
    "FP8Linear",
    "GatedActivation",
    "ModelReport",
    "Packed",
    "Quantized",
    "QuantizedExperts",
    "QuantizedLinear",
    "Sparse24",
    "append_kv",
    "attention",
    "configure",
    "convert_model",
    "deep_gemm",
    "dequantize",
    "dequantize_model",
    "einsum",
    "expert_parallel_moe",
    "flash_attn",
    "from_awq",
    "from_gptq",
    "from_mxfp4",
    "from_nf4",
    "from_pretrained",
    "fuse_model",
    "gemm",
    "grouped_gemm",
    "layer_norm",
    "layers",
    "linear",
    "mamba",
    "matmul_2d",
    "matmul_batched",
    "matmul_grouped",
    "merge_attention",
    "mhc_post",
    "mhc_pre",
    "moe",
    "pack",
    "paged_attention",
    "patch_model",
    "pickled",
    "plan",
    "quantize",
    "quantize_gated",
    "quantize_layer_norm",
    "quantize_packed",
    "quantize_rms_norm",
    "ring_attention",
    "rms_norm",
    "rope",
    "rope_append",
    "route",
    "sample",
    "sparsify_24",
    "stack_experts",
    "tensor",
    "unpack",
    "verify_draft",
]
