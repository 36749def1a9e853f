"""Trains a small mixture-of-experts language model twice, in bf16 and in FP8, and compares them."""

from pathlib import Path

import kernels
import torch
import torch.nn.functional as F
from torch import Tensor, nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
gk = kernels.get_local_kernel(Path(__file__).resolve().parent.parent / "build", backend=DEVICE)

VOCABULARY, HIDDEN, INNER, EXPERTS, TOKENS, STEPS = 16, 64, 32, 4, 256, 200


def weight(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape, dtype=torch.bfloat16) * shape[-1] ** -0.5)


class Model(nn.Module):
    """Predicts a token from the two before it."""

    def __init__(self, compute_dtype: torch.dtype | None) -> None:
        super().__init__()
        self.compute_dtype = compute_dtype
        self.embedding = nn.Embedding(VOCABULARY, HIDDEN, dtype=torch.bfloat16)
        self.mixer, self.router = weight(HIDDEN, 2 * HIDDEN), weight(EXPERTS, HIDDEN)
        self.gate_up, self.down = weight(EXPERTS, 2 * INNER, HIDDEN), weight(EXPERTS, HIDDEN, INNER)
        self.head = weight(VOCABULARY, HIDDEN)

    def forward(self, context: Tensor) -> Tensor:
        fp8 = self.compute_dtype
        x = gk.linear(self.embedding(context).flatten(1), self.mixer, compute_dtype=fp8)
        ids, weights = gk.route(gk.linear(x, self.router), top_k=2)
        x = x + gk.moe(x, self.gate_up, self.down, ids, weights, compute_dtype=fp8)
        return gk.linear(x, self.head, compute_dtype=fp8).float()


def train(compute_dtype: torch.dtype | None) -> tuple[float, float]:
    """The loss on unseen text, before and after."""
    torch.manual_seed(0)
    model = Model(compute_dtype).to(DEVICE)
    language = (3 * torch.randn(VOCABULARY, VOCABULARY, VOCABULARY)).softmax(-1)

    def loss(tokens: int) -> Tensor:
        context = torch.randint(VOCABULARY, (tokens, 2))
        following = language[context[:, 0], context[:, 1]].multinomial(1)[:, 0]
        return F.cross_entropy(model(context.to(DEVICE)), following.to(DEVICE))

    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, STEPS)
    before = loss(8192).item()
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss(TOKENS).backward()
        optimizer.step()
        schedule.step()
    return before, loss(8192).item()


if __name__ == "__main__":
    for name, dtype in (("bf16", None), ("FP8", torch.float8_e4m3fn)):
        print("{}: the loss falls from {:.4f} to {:.4f}".format(name, *train(dtype)))
