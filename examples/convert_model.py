"""Converts a bf16 model to FP8, saves it, and generates a few words."""

import argparse
from pathlib import Path

import kernels
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="a new folder for the FP8 checkpoint")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
options = parser.parse_args()
if options.folder.exists():
    parser.error(f"{options.folder} exists already")

device = "cuda" if torch.cuda.is_available() else "cpu"
gk = kernels.get_local_kernel(Path(__file__).resolve().parents[1] / "build", backend=device)
tokenizer = AutoTokenizer.from_pretrained(options.model)
model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16).to(device)

before = model.get_memory_footprint()
gk.convert_model(model)
print(f"{before / 1e6:.0f} MB in bf16, {model.get_memory_footprint() / 1e6:.0f} MB now")
model.save_pretrained(options.folder)
tokenizer.save_pretrained(options.folder)

prompt = tokenizer("The capital of France is", return_tensors="pt").to(device)
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=8, do_sample=False)[0]))
