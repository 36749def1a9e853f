"""The sweep on a fixed sample, and on conversions that are broken on purpose."""

from types import SimpleNamespace

import pytest
import torch

from .. import support
from .check import AGREES, WRONG, check

DENSE = ["llama", "gemma3_text", "phi3", "opt", "bert", "modernbert", "t5", "longt5", "bart"]
EXPERTS = ["mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss", "aria_text", "jetmoe", "llama4_text"]
RECURRENT = ["mamba2", "jamba", "qwen3_next", "nemotron_h"]
# Their checkpoints have names that the loader of FP8 would misread.
MISREAD = ["qwen4_moe_text", "inkling2_text", "ergo"]
MEDIA = [
    "vit",
    "dinov2",
    "whisper",
    "wav2vec2",
    "clip",
    "llava",
    "qwen3_vl_moe",
    "tipsv2_text_model",
]


@pytest.fixture(autouse=True)
def one_thread():
    """At these sizes, more threads only wait for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("kind", DENSE + EXPERTS + RECURRENT + MEDIA + MISREAD)
def test_an_architecture_converts_and_reloads(gk, device, kind):
    if kind not in support.transformers().CONFIG_MAPPING:
        pytest.skip(f"this release of transformers lacks {kind}")
    outcome = check(gk, kind, device)
    assert outcome.verdict == AGREES, str(outcome)


def test_a_parameter_that_is_called_scale_survives(gk):
    steps = check(gk, "sam3_tracker_video").steps
    assert [steps[step][0] for step in ("dequantised", "fp8")] == [AGREES, AGREES]


def broken(gk, damage, format=None):
    def convert_model(model, **options):
        report = gk.convert_model(model, **options)
        if options.get("format") == format:
            damage(model, model.get_submodule(report.changed[-1]))
        return report

    return SimpleNamespace(**vars(gk) | {"convert_model": convert_model})


def test_misplaced_scales_in_one_layer_are_reported(gk, device):
    def misplace(model, layer):
        layer.weight_scale_inv.copy_(layer.weight_scale_inv.flip(1))

    assert check(broken(gk, misplace), "llama", device, 256).steps["convert"][0] == WRONG


def test_a_checkpoint_with_wrong_scales_is_reported(gk, device):
    def save_doubled(model, layer):
        def save_pretrained(folder, save=model.save_pretrained):
            layer.weight_scale_inv.mul_(2)
            save(folder)

        model.save_pretrained = save_pretrained

    steps = check(broken(gk, save_doubled), "llama", device, 256).steps
    assert [steps[step][0] for step in ("convert", "dequantised", "fp8")] == [AGREES, WRONG, WRONG]


def test_wrong_scales_in_int4_are_reported(gk, device):
    outcome = check(
        broken(gk, lambda _, layer: layer.weight_scale.mul_(2), "int4"), "llama", device
    )
    assert [outcome.steps[step][0] for step in ("int4 saved", "int4 on loading")] == [AGREES, WRONG]
