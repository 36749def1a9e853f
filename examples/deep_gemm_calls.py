"""Code written for DeepGEMM: a dense product, then experts in its contiguous layout."""

from pathlib import Path

import kernels
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
gk = kernels.get_local_kernel(Path(__file__).resolve().parent.parent / "build", backend=DEVICE)
deep_gemm = gk.deep_gemm  # in place of `import deep_gemm`


def report(name: str, result: torch.Tensor, expected: torch.Tensor) -> None:
    error = (result - expected).float().norm() / expected.float().norm()
    print(f"{name}: relative error {error:.2e} against bf16")


torch.manual_seed(0)
x = torch.randn(256, 512, dtype=torch.bfloat16, device=DEVICE)
experts = torch.randn(2, 384, 512, dtype=torch.bfloat16, device=DEVICE)
d = torch.empty(256, 384, dtype=torch.bfloat16, device=DEVICE)

a = deep_gemm.per_token_cast_to_fp8(x, use_ue8m0=False)
casts = [deep_gemm.per_block_cast_to_fp8(expert, use_ue8m0=False) for expert in experts]
deep_gemm.fp8_gemm_nt(a, casts[0], d)
report("dense", d, x @ experts[0].T)

# Each expert's rows are padded to a multiple of 128, and the padding belongs to expert -1.
b = tuple(torch.stack(parts) for parts in zip(*casts, strict=True))
m_indices = torch.tensor([0] * 100 + [-1] * 28 + [1] * 128, dtype=torch.int32, device=DEVICE)
deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, b, d, m_indices)
report("grouped", d[m_indices >= 0], torch.cat([x[:100] @ experts[0].T, x[128:] @ experts[1].T]))
