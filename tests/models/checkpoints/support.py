"""The samples that other libraries wrote, and ways to change and compare checkpoints."""

import json
import re
import shutil
from pathlib import Path

import torch

from ...support import reference
from ..support import transformers

FOLDER = Path(__file__).parent / "samples"
SAMPLES = sorted(path.name for path in FOLDER.iterdir())
_PARTS = {"gate_proj": 0, "w1": 0, "up_proj": 1, "w3": 1}


def load(gk, folder, device="cpu", auto="AutoModelForCausalLM", **options):
    folder = FOLDER / folder if isinstance(folder, str) else folder
    options = {"device_map": device, "dtype": torch.float32} | options
    return gk.from_pretrained(getattr(transformers(), auto), folder, **options)


def read_tensors(*paths):
    from safetensors.torch import load_file

    return {key: t.clone() for path in paths for key, t in load_file(path).items()}


def stored(folder):
    return read_tensors(*sorted(Path(folder).glob("model*.safetensors")))


def expected(name):
    return read_tensors(FOLDER / name / "expected.safetensors")


def config_of(folder):
    return json.loads((Path(folder) / "config.json").read_text())


def changed_copy(name, folder, tensors=None, settings=None, config=None):
    """Each of the three is a function that changes its dictionary in place."""
    from safetensors.torch import save_file

    shutil.copytree(FOLDER / name, folder := folder / name)
    (folder / "expected.safetensors").unlink()
    if tensors:
        tensors(state := stored(folder))
        state = {key: tensor.contiguous().clone() for key, tensor in state.items()}
        save_file(state, folder / "model.safetensors", {"format": "pt"})
    fields = config_of(folder)
    for change, changed in ((settings, fields["quantization_config"]), (config, fields)):
        if change:
            change(changed)
    (folder / "config.json").write_text(json.dumps(fields))
    return folder


@torch.no_grad()
def logits_of(model, ids):
    return model(ids.to(model.device), use_cache=False).logits.float().cpu()


def logit_error(model, name, key="logits"):
    values = expected(name)
    return reference.relative_error(logits_of(model, values["input_ids"]), values[key])


def quantised(gk, model):
    kinds = gk.QuantizedLinear, gk.QuantizedExperts, gk.FP8Linear, gk.FP8Experts
    return {name: module for name, module in model.named_modules() if isinstance(module, kinds)}


def quantizes_inputs(gk, model):
    modules = quantised(gk, model).values()
    return any(p.itemsize == 1 and p.dtype != torch.uint8 for m in modules for p in m.parameters())


def matrix_named(plain, stem):
    """The `[..., N, K]` weight of a plain model that a checkpoint calls so."""
    stem = stem.replace("backbone.", "model.").replace("block_sparse_moe", "mlp")
    state = plain.state_dict()
    if stem in state:
        return (
            state[stem].mT
            if plain.get_submodule(stem.rpartition(".")[0]).is_transposed
            else state[stem]
        )
    if match := re.fullmatch(r"(.*experts)\.(\d+)\.(\w+)", stem):
        experts, index, name = match[1], int(match[2]), match[3].replace("w2", "down_proj")
        if f"{experts}.{name}" in state:
            return state[f"{experts}.{name}"][index]
        return state[f"{experts}.gate_up_proj"][index].chunk(2)[_PARTS[name]]
    return state[f"{stem}.weight"]


def probe(weight):
    columns = torch.arange(weight.shape[-1], dtype=torch.float64)
    waves = torch.cos(columns[:, None] * torch.tensor([1.0, 2.3], dtype=torch.float64))
    return weight.double().cpu() @ waves


def assert_same_tensors(result, wanted):
    assert sorted(result) == sorted(wanted)
    for key, tensor in wanted.items():
        assert (result[key].dtype, result[key].shape) == (tensor.dtype, tensor.shape), key
        bits = (t.cpu().contiguous().flatten().view(torch.uint8) for t in (result[key], tensor))
        assert torch.equal(*bits), key
