"""Writes what users store, with the given build, into a new folder that the tests then open.

Run it once for each release that changes what is stored:
python -m tests.promises.write_stored BUILD tests/promises/stored/NAME
"""

import argparse
import copy
import pickle
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

from tools.load import _import_folder, find_variant, load_package

from ..models import support
from ..support.data import BF16

BLOCK = (32, 32)  # so that small matrices have several
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "vocab_size": 32}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "head_dim": 16}
# A name, and its kind of model, its task, its sizes and its block.
MODELS = {
    "dense": ("llama", "AutoModelForCausalLM", {}, BLOCK),
    "ragged": ("llama", "AutoModelForCausalLM", {"intermediate_size": 160}, (128, 128)),
    "split_experts": ("qwen3_moe", "AutoModelForCausalLM", EXPERTS, BLOCK),
    "stacked_experts": ("qwen3_moe", "AutoModelForCausalLM", EXPERTS, None),
    "classifier": ("llama", "AutoModelForSequenceClassification", {"pad_token_id": 0}, BLOCK),
}
STATE_DICTS = {
    "classifier": MODELS["classifier"],
    "gpt_oss": (
        "gpt_oss",
        "AutoModelForCausalLM",
        {"intermediate_size": 32, "head_dim": 16},
        BLOCK,
    ),
}
IDS = torch.arange(1, 25).view(2, 12)
X = torch.linspace(-2, 2, 3 * 64).sin().view(3, 64).to(BF16)
ROUTING = torch.tensor([[0, 1]] * 3), torch.tensor([[0.25, 0.75]] * 3)


def converted(gk, kind, task, sizes, block_size):
    config = support.small_config(kind, **SIZES | sizes)
    model = getattr(support.transformers(), task).from_config(config, dtype=BF16).eval()
    gk.convert_model(model, block_size=block_size, verbose=False)
    return model


def objects(gk):
    weight, gate = torch.randn(32, 64), gk.GatedActivation(alpha=1.702, up_limit=0.5, up_offset=1.0)
    layers = nn.Sequential(nn.Linear(64, 32, dtype=BF16), nn.Linear(32, 32, dtype=BF16))
    per_tensor = copy.deepcopy(layers)
    report = gk.convert_model(layers, block_size=BLOCK, skip="1", verbose=False)
    gk.convert_model(per_tensor, block_size=None, verbose=False)
    experts = gk.FP8Experts(2, 64, 32, activation=gate, block_size=BLOCK)
    for name in ("gate_up_proj", "down_proj"):
        data, scale = gk.quantize(torch.randn(getattr(experts, name).shape) / 8, block=BLOCK)
        experts.load_state_dict({name: data, f"{name}_scale_inv": scale}, strict=False)
    weights = {
        "fp8": gk.quantize(weight, block=BLOCK),
        "int8": gk.quantize(weight, torch.int8, block=(1, None)),
        **{
            name: gk.quantize_packed(weight, name, group_size=32)
            for name in ("uint4", "nf4", "mxfp4")
        },
    }
    modules = {"layers": layers, "per_tensor": per_tensor, "experts": experts}
    return {"weights": weights, "gate": gate, "report": report, "modules": modules}


@torch.no_grad()
def results(gk, stored):
    """What each stored object computes."""
    found = {name: gk.linear(X, weight) for name, weight in stored["weights"].items()}
    found["gate"] = gk.dequantize(gk.quantize_gated(X, X.flip(1), activation=stored["gate"]))
    for name, module in stored["modules"].items():
        found[name] = module(X, *ROUTING) if name == "experts" else module(X)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    folder = options.folder
    folder.mkdir()
    gk, expected = load_package("cpu", options.build), {}
    torch.manual_seed(0)
    for name, recipe in MODELS.items():
        model = converted(gk, *recipe)
        model.save_pretrained(folder / name)
        expected[f"checkpoint.{name}"] = support.logits(model, IDS)
    for name, recipe in STATE_DICTS.items():
        model = converted(gk, *recipe)
        save_file(model.state_dict(), folder / f"{name}.safetensors")
        expected[f"state_dict.{name}"] = support.logits(model, IDS)
    # A pickle names the package, and pip and `kernels` give it different names.
    assert "gemm_kernels" not in sys.modules
    installed = _import_folder("gemm_kernels", find_variant("cpu", options.build))
    for name, package in {"kernels": gk, "pip": installed}.items():
        torch.manual_seed(0)
        stored = objects(package)
        torch.save(stored, folder / f"objects_{name}.pt")
        torch.save(stored["weights"], folder / f"weights_{name}.pt")
        (folder / f"gate_{name}.pickle").write_bytes(pickle.dumps(stored["gate"]))
    expected |= {f"object.{name}": result for name, result in results(installed, stored).items()}
    save_file(expected, folder / "expected.safetensors")


if __name__ == "__main__":
    main()
