"""Quantises a bf16 layer to FP8, runs it, and prints its error and its speed."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path

import kernels
import torch

BUILD = Path(__file__).resolve().parent.parent / "build"
ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
# The CPU back end is a reference, so it gets a small layer.
FEATURES, TOKEN_COUNTS, CALLS = (8192, (1, 128, 4096), 20) if ON_GPU else (1024, (1, 128), 1)


def relative_error(result: torch.Tensor, expected: torch.Tensor) -> float:
    return float((result.double() - expected.double()).norm() / expected.double().norm())


def microseconds(function: Callable[..., torch.Tensor], *arguments: object) -> float:
    """The median time of a call; on the GPU in a graph, which leaves out Python's share."""

    def calls() -> None:
        for _ in range(CALLS):
            function(*arguments)

    calls()
    run = calls
    if ON_GPU:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            calls()
        run = graph.replay
    times = []
    for _ in range(7):
        start = time.perf_counter()
        run()
        if ON_GPU:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times) / CALLS


@torch.inference_mode()
def main() -> None:
    gk = kernels.get_local_kernel(BUILD, backend=DEVICE)

    torch.manual_seed(0)
    layer = torch.nn.Linear(FEATURES, FEATURES, bias=False, dtype=torch.bfloat16, device=DEVICE)
    weight = gk.quantize(layer.weight, block=(128, 128))
    x = torch.randn(max(TOKEN_COUNTS), FEATURES, dtype=torch.bfloat16, device=DEVICE)
    y = gk.linear(x, weight)

    place = torch.cuda.get_device_name() if ON_GPU else "the CPU back end, which is not tuned"
    print(f"A {FEATURES} x {FEATURES} layer on {place}")
    stored = weight.data.nbytes + weight.scale.nbytes
    print(f"Weights: {layer.weight.nbytes / 1e6:.1f} MB in bf16, {stored / 1e6:.1f} MB in FP8")
    print(f"Relative error against the bf16 layer: {relative_error(y, layer(x)):.1e}")
    a, b = (gk.dequantize(q, torch.float32).double() for q in (gk.quantize(x), weight))
    print(f"Relative error against float64 on the FP8 values: {relative_error(y, a @ b.T):.1e}")

    print(f"\n{'tokens':>6} {'FP8, us':>10} {'bf16, us':>10} {'speed-up':>9}  plan")
    for tokens in TOKEN_COUNTS:
        fp8, bf16 = microseconds(gk.linear, x[:tokens], weight), microseconds(layer, x[:tokens])
        plan = gk.plan(gk.quantize(x[:tokens]), weight)
        print(f"{tokens:6} {fp8:10.1f} {bf16:10.1f} {bf16 / fp8:9.2f}  {plan}")


if __name__ == "__main__":
    main()
