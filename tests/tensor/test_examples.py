"""The C program that runs a Llama model, and the Rust program."""

import importlib.util
import json
import os
import shutil
from pathlib import Path

import pytest
import torch

from tools.manifest import ROOT
from tools.toolchain import find_cuda

from ..packaging.c_library import STRICT_C
from ..packaging.support import need_modules, need_programs, run
from ..packaging.test_c_library import built, link_to_the_cuda_library

SOURCE = ROOT / "examples/c/llama.c"
PROMPT, NEW_TOKENS = [5, 90, 17, 3, 64, 64, 21], 30  # which fill more than two pages


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    need_programs("gcc")
    prefix, program = built("cpu"), tmp_path_factory.mktemp("llama") / "llama"
    flags = ["-std=c99", *STRICT_C.split(), f"-I{prefix}/include", SOURCE, f"-L{prefix}/lib"]
    run("gcc", *flags, "-lgemm_kernels", f"-Wl,-rpath,{prefix}/lib", "-o", program)
    return program


def saved_model(folder, dtype=torch.float32, **settings):
    need_modules("transformers")
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 200, "hidden_size": 64, "intermediate_size": 88, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "eos_token_id": None}
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**sizes | settings, initializer_range=0.2))
    for name, parameter in model.named_parameters():
        if "norm" in name:
            torch.nn.init.uniform_(parameter, 0.5, 1.5)
    model.to(dtype).save_pretrained(folder)
    return LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)


def tokens_of(program, folder, **options):
    return [int(word) for word in run(program, folder, NEW_TOKENS, *PROMPT, **options).split()]


def greedy_tokens(model):
    ids = model.generate(torch.tensor([PROMPT]), max_new_tokens=NEW_TOKENS, do_sample=False)
    tokens = ids[0, len(PROMPT) :].tolist()
    assert len(set(tokens)) > 10, "so dull a model would hide a fault"
    return tokens


OTHER_SETTINGS = {
    "tie_word_embeddings": True,
    "head_dim": 32,
    "rms_norm_eps": 0.01,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
}


@pytest.mark.parametrize("settings", [{}, OTHER_SETTINGS], ids=["defaults", "others"])
def test_llama_gives_transformers_greedy_tokens(llama, tmp_path, settings):
    model = saved_model(tmp_path, **settings)
    assert tokens_of(llama, tmp_path) == greedy_tokens(model)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_in_16_bits_each_token_is_the_likeliest_up_to_rounding(llama, tmp_path, dtype):
    model = saved_model(tmp_path, dtype)
    tokens = tokens_of(llama, tmp_path)
    logits = model(torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) - 1 : -1]
    shortfall = logits.amax(1) - logits[range(NEW_TOKENS), tokens]
    assert shortfall.max() <= 8 * torch.finfo(dtype).eps * logits.abs().max()


def test_llama_names_what_it_cannot_run(llama, tmp_path):
    saved_model(tmp_path)
    config, weights = tmp_path / "config.json", tmp_path / "model.safetensors"
    valid, content = json.loads(config.read_text()), weights.read_bytes()

    def refusal(*words):
        return run(llama, tmp_path, *(words or (1, 1)), fails=True)

    assert "200 is not a number, or is out of range" in refusal(1, 200)
    for change, message in [
        ({"model_type": "qwen3"}, "only Llama"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "no scaled RoPE"),
        ({"hidden_size": 32}, "does not have the shape"),
        ({"num_hidden_layers": 3}, "is not in model.safetensors"),
    ]:
        config.write_text(json.dumps(valid | change))
        assert message in refusal()
    config.write_text(json.dumps(valid))
    for length, message in [
        (len(content) - 1, "past the end"),
        (100, "cut short"),
        (3, "cut short"),
    ]:
        weights.write_bytes(content[:length])
        assert message in refusal()


@pytest.fixture
def cuda_llama(tmp_path):
    need_programs("nvcc")
    cuda = find_cuda()
    flags = ["-DEXAMPLE_CUDA", "-idirafter", cuda.home / "include"]
    flags += [cuda.library("libcudart_static.a"), "-ldl", "-lrt", "-pthread"]
    return link_to_the_cuda_library(SOURCE, tmp_path / "llama", *flags)


def test_llama_reports_a_missing_gpu(cuda_llama):
    output = run(cuda_llama, ".", 1, 1, env={"CUDA_VISIBLE_DEVICES": ""}, fails=True)
    assert "error: " in output and "config.json" not in output


@pytest.mark.gpu
def test_llama_on_the_gpu(cuda_llama, tmp_path):
    model = saved_model(tmp_path)
    wheels = importlib.util.find_spec("nvidia")  # where torch's cuBLASLt lies
    roots = [find_cuda().home, *map(Path, wheels.submodule_search_locations if wheels else [])]
    folders = [str(path.parent) for root in roots for path in root.rglob("libcublasLt.so.*")]
    path = os.pathsep.join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), *folders]))
    assert tokens_of(cuda_llama, tmp_path, env={"LD_LIBRARY_PATH": path}) == greedy_tokens(model)


def test_the_rust_example(tmp_path):
    need_programs("cargo", "bindgen")
    folder = shutil.copytree(ROOT / "examples/rust", tmp_path / "rust")
    env = {"GEMM_KERNELS_PREFIX": built("cpu")}
    output = run("cargo", "run", "--offline", "--quiet", cwd=folder, env=env)
    assert "[0.250, 0.750, 0.500, 0.500]\nrefused: the axis (dim) is 2" in output
    assert "warning" not in output
