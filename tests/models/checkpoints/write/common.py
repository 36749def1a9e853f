"""The random models that the scripts beside this one quantise, and their expected values.

Run a script in an environment that has the versions in its docstring. It writes the samples named
on the command line, or all of its own. A sample's expected.safetensors holds:

  input_ids         [1, 16]
  logits            of the plain fp32 model with the weights that the library dequantised
  quantized_logits  of the library's own fp32 forward with 8-bit activations and a plain KV cache
  NAME.probe        W @ cos(arange(K)[:, None] * [1.0, 2.3]) for each quantised [N, K] matrix
"""

import shutil
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

SAMPLES = Path(__file__).resolve().parents[1] / "samples"
VOCABULARY = 64
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 64, "norm_topk_prob": True},
    "mixtral": {"num_local_experts": 4, "intermediate_size": 64},
    "gpt_oss": {"num_local_experts": 4, "intermediate_size": 64},
    "nemotron_h": {
        "layers_block_type": ["moe"],
        "n_routed_experts": 4,
        "moe_intermediate_size": 64,
        "moe_shared_expert_intermediate_size": 128,
        "routed_scaling_factor": 2.5,
    },
}
CALIBRATION = torch.randint(VOCABULARY, (16, 64), generator=torch.Generator().manual_seed(1))


def each(samples):
    """Yields an empty folder, a plain checkpoint and the settings, for each sample asked for."""
    for name in sys.argv[1:] or samples:
        settings = dict(samples[name])
        folder = SAMPLES / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        model = {"model_type": "qwen3_moe" if name.endswith("-moe") else "llama"}
        with tempfile.TemporaryDirectory() as source:
            random_model(**model | settings.pop("model", {})).save_pretrained(source)
            yield folder, source, settings


@torch.no_grad()
def random_model(model_type, dtype=torch.bfloat16, **sizes):
    if model_type in EXPERTS:
        sizes = {"num_experts_per_tok": 2} | EXPERTS[model_type] | sizes
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SIZES | sizes))
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if "norm" in name:
            tensor.uniform_(0.5, 1.5)
        elif name.endswith(("bias", "sinks")):
            tensor.normal_(0, 0.2)
        elif "embed" in name:
            tensor.normal_(0, 0.5)
        else:  # Matrices, rows and columns differ in size, so that a misplaced scale shows.
            *experts, rows, columns = tensor.shape
            tensor.normal_(0, columns**-0.5)
            for shape in (*experts, 1, 1), (*experts, rows, 1), (*experts, 1, columns):
                tensor.mul_(torch.empty(shape).uniform_(0.5, 1.5))
    return model.to(dtype)


def stored(folder):
    files = sorted(Path(folder).glob("model*.safetensors"))
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def plain_model(folder, source, replacements):
    """In fp32: the sample's tensors that the plain checkpoint has too, and the replacements."""
    plain = stored(source)
    state = {name: tensor for name, tensor in stored(folder).items() if name in plain}
    state = {name: tensor.float().contiguous() for name, tensor in (state | replacements).items()}
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copy(Path(source, "config.json"), scratch)
        save_file(state, Path(scratch, "model.safetensors"), {"format": "pt"})
        # transformers 4 loads in fp32 unasked, and has another name for the argument.
        options = {} if transformers.__version__.startswith("4.") else {"dtype": torch.float32}
        model, report = AutoModelForCausalLM.from_pretrained(
            scratch, output_loading_info=True, **options
        )
    assert not any(report.values()), report
    return model


def clearly_routed(model):
    """Tokens whose second expert is well ahead of the third, so that rounding keeps the order."""
    candidates = torch.randint(VOCABULARY, (1024, 16), generator=torch.Generator().manual_seed(2))
    routers = [m for name, m in model.named_modules() if name.endswith((".gate", ".router"))]
    if not routers:
        return candidates[:1].clone()
    (router,), inputs = routers, []
    with router.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0])):
        model(candidates, use_cache=False)
    hidden = inputs[0].reshape(*candidates.shape, -1)
    scores = torch.nn.functional.linear(hidden, router.weight, getattr(router, "bias", None))
    if hasattr(router, "e_score_correction_bias"):
        scores = scores.sigmoid() + router.e_score_correction_bias
    best, experts = scores.topk(3)
    uses_all = torch.nn.functional.one_hot(experts[..., :2]).sum((1, 2)).all(-1)
    margin = (best[..., 1] - best[..., 2]).amin(-1) * uses_all
    return candidates[margin.argmax()][None].clone()


def probe(weight):
    columns = torch.arange(weight.shape[-1], dtype=torch.float64)
    waves = torch.cos(columns[:, None] * torch.tensor([1.0, 2.3], dtype=torch.float64))
    return (weight.double() @ waves).float()


@torch.no_grad()
def write_expected(folder, source, weights, quantized_model=None, replacements=None):
    """`weights` maps names of modules to fp32 [N, K]; `replacements`, if they are not `.weight`."""
    assert weights and all(weight.dtype == torch.float32 for weight in weights.values())
    replacements = replacements or {f"{name}.weight": weight for name, weight in weights.items()}
    model = plain_model(folder, source, replacements)
    input_ids = clearly_routed(model)
    logits = model(input_ids, use_cache=False).logits
    expected = {"input_ids": input_ids, "logits": logits}
    expected |= {f"{name}.probe": probe(weight) for name, weight in weights.items()}
    others = {"the unquantised model": plain_model(source, source, {})(input_ids, use_cache=False)}
    if quantized_model is not None:
        others["quantised activations"] = quantized_model(input_ids, use_cache=False)
        expected["quantized_logits"] = others["quantised activations"].logits
        assert expected["quantized_logits"].dtype == torch.float32
    save_file(expected, folder / "expected.safetensors")
    errors = [
        f"{(o.logits - logits).norm() / logits.norm():.3f} from {n}" for n, o in others.items()
    ]
    print(f"wrote {folder.name}: {len(weights)} matrices,", ", ".join(errors), flush=True)
