"""A transformers model that runs on the copy of gemm-kernels in its own repository.

Run this file with a folder's name to save such a model there, with random weights.
"""

import sys
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from kernels import get_local_kernel
from transformers import PretrainedConfig, PreTrainedModel


@cache
def vendored_kernels(model_folder: str, backend: str) -> ModuleType:
    return get_local_kernel(Path(model_folder, "gemm-kernels"), backend=backend)


class Fp8MlpConfig(PretrainedConfig):
    model_type = "fp8_mlp"

    def __init__(self, hidden_size: int = 256, inner_size: int = 512, **others: Any) -> None:
        self.hidden_size, self.inner_size = hidden_size, inner_size
        super().__init__(**others)


class Fp8Mlp(PreTrainedModel):
    config_class = Fp8MlpConfig

    def __init__(self, config: Fp8MlpConfig) -> None:
        super().__init__(config)
        self.up = torch.nn.Linear(config.hidden_size, config.inner_size, bias=False)
        self.down = torch.nn.Linear(config.inner_size, config.hidden_size, bias=False)
        self.fp8_weights: dict[torch.device, list[Any]] = {}
        self.post_init()

    @torch.no_grad()
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # transformers runs a copy of this file from its cache, so __file__ is not in the folder.
        gk = vendored_kernels(self.name_or_path, x.device.type)
        if x.device not in self.fp8_weights:
            weights = (self.up.weight, self.down.weight)
            self.fp8_weights[x.device] = [gk.quantize(w, block=(128, 128)) for w in weights]
        up, down = self.fp8_weights[x.device]
        return gk.linear(gk.linear(x, up, activation="silu"), down)


if __name__ == "__main__":
    if len(sys.argv) != 2 or any(Path(sys.argv[1]).glob("*")):
        sys.exit(f"usage: python {sys.argv[0]} NEW_FOLDER")
    config = Fp8MlpConfig()
    config.auto_map = {
        "AutoConfig": "modeling_fp8_mlp.Fp8MlpConfig",
        "AutoModel": "modeling_fp8_mlp.Fp8Mlp",
    }
    Fp8Mlp(config).save_pretrained(sys.argv[1])
    Path(sys.argv[1], "modeling_fp8_mlp.py").write_bytes(Path(__file__).read_bytes())
