"""DeepGEMM's other names. They can be imported, so that code which never calls them still runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

_FUNCTIONS = """
    fp8_gemm_nt_skip_head_mid tf32_hc_prenorm_gemm
    fp8_mqa_logits fp8_paged_mqa_logits fp8_fp4_mqa_logits fp8_fp4_paged_mqa_logits
    get_paged_mqa_logits_metadata
    fp8_mega_moe fp8_fp4_mega_moe bf16_mega_moe mega_moe_pre_dispatch mega_moe_pre_dispatch_sm90
    SymmBuffer SM90SymmBuffer get_symm_buffer_for_mega_moe get_symm_buffer_for_sm90_mega_moe
    transform_weights_for_mega_moe transform_weights_for_mega_moe_sm90
    per_token_cast_to_fp4 cast_back_from_fp4 transpose_packed_fp4
    get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor
    init_dist uneven_all_gather bench bench_kineto calc_diff
""".split()  # noqa: SIM905


def missing(name: str) -> Callable[..., NoReturn]:
    """A module's `__getattr__`."""
    message = f"DeepGEMM's {name} is not offered by gemm-kernels"
    if name not in _FUNCTIONS:
        raise AttributeError(message)

    def refuse(*arguments: Any, **keywords: Any) -> NoReturn:
        raise NotImplementedError(message)

    return refuse
