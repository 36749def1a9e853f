// This family's calls of the C ABI, which tests/packaging runs.
#include "../packaging/abi_contract.h"

ABI_CASE(quantize_operations) {
  CHECK_OPERATION(quantize, {
    call.tensor(args.x, GK_FLOAT32, {kRows, kDepth});
    call.operand(args.out, {kRows, kDepth});
  });
  CHECK_OPERATION(dequantize, {
    call.operand(args.q, {kRows, kDepth});
    call.tensor(args.out, GK_FLOAT32, {kRows, kDepth});
  });
  CHECK_OPERATION(quantize_transposed, {
    call.tensor(args.x, GK_FLOAT32, {kRows, kDepth});
    call.operand(args.transposed, {kDepth, 128 * (kExperts + 1)});
    call.operand(args.out, {kRows, kDepth});
    call.tensor(args.offsets, GK_INT32, {kExperts});
    call.tensor(args.block_ends, GK_INT32, {kExperts});
  });
  CHECK_OPERATION(quantize_gated, {
    call.tensor(args.gate, GK_FLOAT32, {kRows, kDepth});
    call.tensor(args.up, GK_FLOAT32, {kRows, kDepth});
    call.operand(args.out, {kRows, kDepth});
    call.link(args.activation, {});
  });
  CHECK_OPERATION(norm, {
    call.tensor(args.x, GK_FLOAT32, {kRows, kDepth});
    call.tensor(args.out, GK_FLOAT32, {kRows, kDepth});
    call.tensor(args.weight, GK_FLOAT32, {kDepth});
    call.tensor(args.bias, GK_FLOAT32, {kDepth});
    call.tensor(args.residual, GK_FLOAT32, {kRows, kDepth});
    call.tensor(args.sum, GK_FLOAT32, {kRows, kDepth});
  });
  CHECK_OPERATION(quantize_norm, {
    call.tensor(args.x, GK_FLOAT32, {kRows, kDepth});
    call.operand(args.out, {kRows, kDepth});
    call.tensor(args.weight, GK_FLOAT32, {kDepth});
    call.tensor(args.bias, GK_FLOAT32, {kDepth});
    call.tensor(args.residual, GK_FLOAT32, {kRows, kDepth});
    call.tensor(args.sum, GK_FLOAT32, {kRows, kDepth});
  });
}

// Ways to call a norm that Python has no words for.
ABI_CASE(norm_aliases_and_blocks) {
  const std::vector<int64_t> sizes = {2, 2}, per_row = {2, 1}, shared = {1, 1};
  float x[] = {1, 2, 3, 4}, residual[] = {0, -3, 1, 0, 0}, scales[2];
  uint8_t codes[4];
  Bytes workspace(1024);
  const gk_tensor input = tensor_of(x, GK_FLOAT32, sizes),
                  added = tensor_of(residual, GK_FLOAT32, sizes);
  const gk_tensor data = tensor_of(codes, GK_FLOAT8_E4M3, sizes);
  const auto norm = [&](const gk_tensor& sum, const std::vector<int64_t>& scale_sizes) {
    const gk_tensor scale = tensor_of(scales, GK_FLOAT32, scale_sizes);
    const gk_operand out = {sizeof out, &data, &scale, 0, 0, nullptr, nullptr, nullptr, 0, 0};
    const gk_quantize_norm_args args = {sizeof args, &input, &out,    nullptr, nullptr,
                                        &added,      &sum,   nullptr, 0,       0};
    return gk_quantize_norm(&args, nullptr, workspace.data(), workspace.size(), nullptr);
  };
  report(norm(added, shared) == GK_INVALID_VALUE, "a norm's rows cannot share a scale");
  report(norm(added, sizes) == GK_INVALID_VALUE, "a norm has no scale for each element");
  report(norm(tensor_of(residual + 1, GK_FLOAT32, sizes), per_row) == GK_INVALID_VALUE,
         "a sum that is shifted against the residual is refused");
  report(norm(added, per_row) == GK_OK && residual[1] == -1 && residual[2] == 4 &&
             codes[0] == 0x7e && codes[1] == 0xfe,
         "a norm's sum may replace the residual");
  report(norm(input, per_row) == GK_OK && x[0] == 2 && x[3] == 8, "a norm's sum may replace x");
}

ABI_CASE(packed_matrices_start_at_a_byte) {
  const std::vector<int64_t> stacked = {2, 1, 3};
  Bytes codes(3);
  float values[6];
  const gk_tensor data = tensor_of(codes.data(), GK_NF4, stacked);
  const gk_tensor floats = tensor_of(values, GK_FLOAT32, stacked);
  const gk_operand q = {sizeof q, &data, nullptr, 0, 0, nullptr, nullptr, nullptr, 0, 0};
  const gk_dequantize_args args = {sizeof args, &q, &floats};
  report(gk_dequantize(&args, nullptr, nullptr, 0, nullptr) == GK_INVALID_VALUE &&
             strstr(gk_last_error(), "must start at a byte"),
         "a matrix that starts within a byte is refused");
}
