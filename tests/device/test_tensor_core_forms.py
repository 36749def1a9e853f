"""The wrappers of wgmma and mma take the types that the hardware has, and no others."""

import re

from tools.manifest import ROOT
from tools.toolchain import find_cuda

from ..packaging.support import need_programs, run

FP8, BYTES = ("e4m3", "e5m2"), ("i8", "u8")
# The sums' type and the operands', by the name in the instruction.
FORMS = {
    **{f"f32.{a}.{a}": ("float", a, a) for a in ("bf16", "f16")},
    **{f"f32.{a}.{b}": ("float", a, b) for a in FP8 for b in FP8},
    **{f"s32.{a}.{b}".replace("i8", "s8"): ("int", a, b) for a in BYTES for b in BYTES},
}
UNKNOWN = [
    ("float", "f32", "f32"),
    ("float", "e2m1", "e2m1"),
    ("float", "e4m3", "e8m0"),
    ("float", "bf16", "f16"),
    ("float", "i8", "i8"),
    ("int", "e4m3", "e4m3"),
    ("int", "i8", "i4"),
]


def wgmma(sums, a, b, transposes=""):
    return f"{sums} d[16] = {{}}; ptx::multiply<DType::{a}, DType::{b}{transposes}>(d, 0, 0, 1);"


def sparse_wgmma(sums, a, b):
    return f"{sums} d[64] = {{}}; ptx::multiply_sparse<DType::{a}, DType::{b}, 0>(d, 0, 0, 0, 1);"


def mma(sums, a, b):
    return f"{sums} d[4] = {{}}; ptx::multiply_fragments<DType::{a}, DType::{b}>(d, {{}}, {{}});"


def compile_to_ptx(folder, bodies, fails=False):
    """A kernel for each body. Returns what nvcc printed."""
    need_programs("nvcc")
    lines = ['#include "ptx/mma.cuh"', '#include "ptx/wgmma_sparse.cuh"', "using namespace gk;"]
    lines += [f"__global__ void kernel_{i}() {{ {body} }}" for i, body in enumerate(bodies)]
    (folder / "forms.cu").write_text("\n".join(lines))
    flags = ["-std=c++20", "--expt-relaxed-constexpr", "-arch=sm_90a", f"-I{ROOT}/gemm-kernels"]
    return run(find_cuda().nvcc, *flags, "-ptx", "forms.cu", cwd=folder, fails=fails)


def test_each_wgmma_form_becomes_its_own_instruction(tmp_path):
    compile_to_ptx(tmp_path, [wgmma(*form) for form in FORMS.values()])
    ptx = (tmp_path / "forms.ptx").read_text()
    assert re.findall(r"wgmma\.mma_async\.sync\.aligned\.m64n32k\d+\.(\S+)", ptx) == list(FORMS)


def test_each_sparse_wgmma_form_becomes_its_own_instruction(tmp_path):
    forms = {name: form for name, form in FORMS.items() if "u8" not in name}
    compile_to_ptx(tmp_path, [sparse_wgmma(*form) for form in forms.values()])
    ptx = (tmp_path / "forms.ptx").read_text()
    assert re.findall(r"mma_async\.sp\.sync\.aligned\.m64n128k\d+\.(\S+)", ptx) == list(forms)


def test_an_unknown_form_does_not_compile(tmp_path):
    bodies = [call(*form) for call in (wgmma, sparse_wgmma, mma) for form in UNKNOWN]
    bodies.append(wgmma("float", "e4m3", "e4m3", ", false, true"))
    printed = compile_to_ptx(tmp_path, bodies, fails=True)
    reasons = re.findall(
        r'error: static assertion failed with "(no wgmma|no mma|wgmma tr)', printed
    )
    count = len(UNKNOWN)
    assert sorted(reasons) == ["no mma"] * count + ["no wgmma"] * 2 * count + ["wgmma tr"]
