"""Loads an FP8 checkpoint with transformers, and runs it on these kernels."""

import argparse
from pathlib import Path

import kernels
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("checkpoint", help="as Qwen/Qwen3-8B-FP8, or what convert_model.py wrote")
checkpoint = parser.parse_args().checkpoint

device = "cuda" if torch.cuda.is_available() else "cpu"
gk = kernels.get_local_kernel(Path(__file__).resolve().parents[1] / "build", backend=device)
tokenizer = AutoTokenizer.from_pretrained(checkpoint)
model = AutoModelForCausalLM.from_pretrained(checkpoint).to(device)

gk.patch_model(model)

prompt = tokenizer("The capital of France is", return_tensors="pt").to(device)
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=8, do_sample=False)[0]))
