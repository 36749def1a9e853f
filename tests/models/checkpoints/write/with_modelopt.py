"""Writes the modelopt-* samples: nvidia-modelopt 0.49.0, transformers 5.21.0."""

import copy

import modelopt.torch.quantization as mtq
import torch
from common import CALIBRATION, each, plain_model, stored, write_expected
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
from transformers import AutoModelForCausalLM


def extended(config, rules):
    return config | {"quant_cfg": config["quant_cfg"] + rules}


FP8, NVFP4 = mtq.FP8_DEFAULT_CFG, mtq.NVFP4_DEFAULT_CFG
FP8_ATTENTION = [
    {"quantizer_name": f"*self_attn*{part}_quantizer", "cfg": {"num_bits": (4, 3), "axis": None}}
    for part in ("weight", "input")
]
SAMPLES = {
    "modelopt-fp8": {"config": FP8},
    "modelopt-fp8-kv-cache": {"config": extended(FP8, mtq.FP8_KV_CFG["quant_cfg"])},
    "modelopt-nvfp4": {"config": NVFP4},
    "modelopt-fp8-moe": {"config": FP8},
    "modelopt-nvfp4-moe": {"config": NVFP4},
    "modelopt-mixed-moe": {"config": extended(NVFP4, FP8_ATTENTION)},
}


def dequantize(tensors, name):
    weight, scale = tensors[f"{name}.weight"], tensors[f"{name}.weight_scale"]
    rows, columns = weight.shape
    if weight.dtype != torch.uint8:
        return FP8QTensor(weight.shape, torch.float32, weight).dequantize(scale=scale)
    return NVFP4QTensor((rows, 2 * columns), torch.float32, weight).dequantize(
        scale=scale, double_scale=tensors[f"{name}.weight_scale_2"], block_sizes={-1: 16}
    )


def with_fp8_inputs(model, tensors):
    """Adds the library's input quantisers to a plain model, with the exported scales.

    All experts of a layer share theirs.
    """
    rules = [{"quantizer_name": "*weight_quantizer", "enable": False}]
    mtq.quantize(model, copy.deepcopy(extended(FP8, rules)), lambda model: model(CALIBRATION))
    for name, module in model.named_modules():
        if name.endswith("input_quantizer") and module.is_enabled:
            name = name[: -len(".input_quantizer")].replace("experts.", "experts.0.")
            module.amax = 448 * tensors[f"{name.replace('gate_up', 'up')}.input_scale"]
    return model


def main():
    for folder, source, settings in each(SAMPLES):
        model = AutoModelForCausalLM.from_pretrained(source)
        mtq.quantize(model, copy.deepcopy(settings["config"]), lambda model: model(CALIBRATION))
        export_hf_checkpoint(model, export_dir=folder)

        tensors = stored(folder)
        names = [key.rpartition(".")[0] for key in tensors if key.endswith(".weight_scale")]
        weights = {name: dequantize(tensors, name) for name in names}
        quantized = None
        if "-fp8" in folder.name:
            plain = plain_model(folder, source, {f"{n}.weight": w for n, w in weights.items()})
            quantized = with_fp8_inputs(plain, tensors)
        write_expected(folder, source, weights, quantized)


if __name__ == "__main__":
    main()
