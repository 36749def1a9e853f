"""What users stored with each release still opens, and computes what it did."""

import copy
import io
import pickle
import pickletools
import zipfile
from pathlib import Path

import pytest
import torch

from ..models import support
from ..packaging.support import need_modules
from ..support import reference
from ..support.checks import assert_same_bits
from . import write_stored
from .write_stored import IDS, MODELS, STATE_DICTS

RELEASES = sorted((Path(__file__).parent / "stored").iterdir())
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
each_loader = pytest.mark.parametrize("loader", ["kernels", "pip"])
# Torch's own kernels round bf16 differently from one machine to the next, and FP8 magnifies that.
ANOTHER_MACHINE = 0.05


def load(path):
    need_modules("safetensors")
    from safetensors.torch import load_file

    return load_file(path)


def assert_logits(model, release, name):
    expected = load(release / "expected.safetensors")[name]
    assert reference.relative_error(support.logits(model, IDS), expected) < ANOTHER_MACHINE


@each_release
@pytest.mark.parametrize("name", MODELS)
def test_a_checkpoint_loads_and_can_be_saved_for_every_reader(gk, release, name, tmp_path):
    task = MODELS[name][1]
    model = support.load_fp8(release / name, auto=task)
    assert gk.patch_model(model).changed
    assert_logits(model, release, f"checkpoint.{name}")
    model.save_pretrained(tmp_path)
    again = support.load_dequantised(tmp_path, auto=task)
    assert gk.patch_model(again).changed
    assert_logits(again, release, f"checkpoint.{name}")


@each_release
@pytest.mark.parametrize("name", STATE_DICTS)
def test_a_state_dict(gk, release, name):
    model, state = (
        write_stored.converted(gk, *STATE_DICTS[name]),
        load(release / f"{name}.safetensors"),
    )
    model.load_state_dict(state)
    assert_logits(model, release, f"state_dict.{name}")
    kept = {key: t for key, t in model.state_dict().items() if t.dtype == state[key].dtype}
    assert len(kept) >= len(state) - 2  # a task head is dequantised
    assert_same_bits(kept, {key: state[key] for key in kept})


@each_release
@each_loader
def test_pickles(gk, release, loader):
    stored = torch.load(release / f"objects_{loader}.pt", weights_only=False)
    expected = load(release / "expected.safetensors")
    for name, result in write_stored.results(gk, stored).items():
        assert_same_bits(result, expected[f"object.{name}"])
    assert type(stored["weights"]["fp8"]) is gk.Quantized
    assert type(stored["weights"]["nf4"]) is gk.Packed
    assert type(stored["report"]) is gk.ModelReport and stored["report"].changed == ["0"]
    assert pickle.loads((release / f"gate_{loader}.pickle").read_bytes()) == stored["gate"]
    for module in stored["modules"].values():
        assert not [name for name, _ in module.named_parameters() if "scale" in name]
        before = copy.deepcopy(support.codes_and_scales(module))
        assert_same_bits(support.codes_and_scales(module.half()), before)


@each_release
def test_weights_open_in_torchs_safe_mode(gk, release):
    weights = torch.load(release / "weights_pip.pt", weights_only=True)
    file = io.BytesIO()
    torch.save(weights, file)
    again = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    expected = load(release / "expected.safetensors")
    for name, weight in again.items():
        assert_same_bits(gk.linear(write_stored.X, weight), expected[f"object.{name}"])


def names_in(value, package):
    file = io.BytesIO()
    torch.save(value, file)
    data = zipfile.ZipFile(file).read("archive/data.pkl")
    names = (name for op, name, _ in pickletools.genops(data) if op.name == "GLOBAL")
    return {
        name.removeprefix(package).replace(" ", ".") for name in names if name.startswith(package)
    }


def test_new_pickles_name_only_public_paths(gk, tmp_path):
    need_modules("peft")
    import peft

    _, patched = support.loaded_fp8_model("qwen3_moe", tmp_path, num_hidden_layers=1)
    gk.patch_model(patched, skip="o_proj")
    options = {"target_modules": ["q_proj"], "modules_to_save": ["v_proj"], "use_dora": True}
    adapted = peft.get_peft_model(patched, peft.LoraConfig(**options))
    names = names_in((write_stored.objects(gk), adapted), gk.__name__)
    assert {".Quantized", ".Packed", ".GatedActivation", ".FP8Linear", ".FP8Experts"} < names
    public = {f".{name}" for name in gk.__all__} | {f".pickled.{n}" for n in gk.pickled.__all__}
    assert names <= public
