"""Writes the awq-* samples: AutoAWQ 0.2.9, transformers 4.51.3."""

import torch
from awq import AutoAWQForCausalLM
from awq.utils.packing_utils import dequantize_gemm
from common import CALIBRATION, each, stored, write_expected

HALF = {"dtype": torch.float16}
SAMPLES = {
    "awq-gemm": {"q_group_size": 128, "model": HALF | {"intermediate_size": 256}},
    "awq-gemm-moe": {"q_group_size": 32, "modules_to_not_convert": ["mlp.gate"], "model": HALF},
}


def main():
    for folder, source, settings in each(SAMPLES):
        model = AutoAWQForCausalLM.from_pretrained(source, device_map="cpu")
        config = {"w_bit": 4, "zero_point": True, "version": "GEMM"} | settings
        model.quantize(None, config, calib_data=CALIBRATION.tolist(), max_calib_seq_len=64)
        model.save_quantized(str(folder))

        tensors, weights = stored(folder), {}
        for name in (key.rpartition(".")[0] for key in tensors if key.endswith(".qweight")):
            codes, zeros, scales = (tensors[f"{name}.{n}"] for n in ("qweight", "qzeros", "scales"))
            weights[name] = dequantize_gemm(
                codes, zeros, scales.float(), 4, config["q_group_size"]
            ).T
        write_expected(folder, source, weights)


if __name__ == "__main__":
    main()
