// This family's calls of the C ABI, which tests/packaging runs.
#include "../packaging/abi_contract.h"

ABI_CASE(gemm_operations) {
  CHECK_OPERATION(gemm, {
    call.operand(args.a, {kRows, kDepth});
    call.operand(args.b, {kCols, kDepth});
    call.tensor(args.out, GK_FLOAT32, {kRows, kCols});
    call.tensor(args.bias, GK_FLOAT32, {kCols});
    call.tensor(args.c, GK_FLOAT32, {kRows, kCols});
  });
  CHECK_OPERATION(linear, {
    call.tensor(args.x, GK_FLOAT32, {kRows, kDepth});
    call.operand(args.weight, {kCols, kDepth});
    call.tensor(args.out, GK_FLOAT32, {kRows, kCols});
    call.tensor(args.bias, GK_FLOAT32, {kCols});
  });
  CHECK_OPERATION(linear, {
    call.tensor(args.x, GK_FLOAT32, {kRows, kDepth});
    call.operand(args.weight, {kCols, kDepth});
    call.tensor(args.out, GK_FLOAT32, {kRows, kCols});
    call.tensor(args.bias, GK_FLOAT32, {kCols});
    call.tensor(args.norm_weight, GK_FLOAT32, {kDepth});
    call.tensor(args.residual, GK_FLOAT32, {kRows, kCols});
  });
  CHECK_OPERATION(grouped_gemm, {
    call.operand(args.a, {kRows, kDepth});
    call.operand(args.b, {kExperts, kCols, kDepth});
    call.tensor(args.out, GK_FLOAT32, {kRows, kCols});
    call.tensor(args.offsets, GK_INT32, {kExperts});
  });
  CHECK_OPERATION(grouped_gemm, {
    call.operand(args.a, {kRows, kDepth});
    call.operand(args.b, {kExperts, kCols, kDepth});
    call.tensor(args.out, GK_FLOAT32, {kRows, kCols});
    call.tensor(args.row_groups, GK_INT32, {kRows});
  });
  CHECK_OPERATION(k_grouped_gemm, {
    call.operand(args.a, {kRows, kDepth});
    call.operand(args.b, {kCols, kDepth});
    call.tensor(args.out, GK_FLOAT32, {kExperts, kRows, kCols});
    call.tensor(args.block_ends, GK_INT32, {kExperts});
  });
  CHECK_OPERATION(batched_gemm, {
    call.operand(args.a, {kExperts, kRows, kDepth});
    call.operand(args.b, {kExperts, kCols, kDepth});
    call.tensor(args.out, GK_FLOAT32, {kExperts, kRows, kCols});
  });
  CHECK_OPERATION(linear, {
    call.tensor(args.x, GK_FLOAT32, {kRows, kDepth + 1});
    call.packed_weights(args.weight, {kCols + 1, kDepth + 1});
    call.tensor(args.out, GK_FLOAT32, {kRows, kCols + 1});
  });
}

ABI_CASE(groups_in_series) {
  const std::vector<int64_t> sizes = {2, 384}, stacked = {3, 2, 2}, by_columns = {1, 2};
  // Rows of 128 ones and twos, then rows of 256 threes and fours.
  std::vector<float> values;
  for (const int value : {1, 2, 3, 4}) values.insert(values.end(), value < 3 ? 128 : 256, value);
  std::vector<float> sums(12, -1.0f);
  gk_tensor data = tensor_of(values.data(), GK_FLOAT32, sizes);
  const gk_tensor out = tensor_of(sums.data(), GK_FLOAT32, stacked);
  const gk_operand both = {sizeof both, &data, nullptr, 0, 0, nullptr, nullptr, nullptr, 0, 0};
  gk_k_grouped_gemm_args args = {sizeof args, &both, &both, &out, nullptr, nullptr, nullptr};
  const auto run = [&](std::vector<int64_t> ks) {
    args.sizes = ks.data();
    return gk_k_grouped_gemm(&args, nullptr, nullptr, 0, nullptr);
  };
  for (const auto& wrong : {std::vector<int64_t>{128, 0, 128}, {128, 64, 192}, {512, -128, 0}}) {
    report(run(wrong) == GK_INVALID_VALUE && strstr(gk_last_error(), "sizes") && sums[0] == -1,
           "sizes that are not whole blocks of K are refused");
  }
  const std::vector<float> expected = {128, 256, 256, 512, 0, 0, 0, 0, 2304, 3072, 3072, 4096};
  report(run({128, 0, 256}) == GK_OK && sums == expected, "each group is a matrix of its own");
  data.strides = by_columns.data();
  report(run({128, 0, 256}) == GK_INVALID_VALUE, "operands in series are row-major");
  data.strides = nullptr;
  args.block_ends = &out;
  report(run({128, 0, 256}) == GK_INVALID_VALUE, "sizes beside block_ends are refused");
}

// Python starts each packed row at a byte. C need not.
ABI_CASE(packed_rows_without_gaps) {
  const std::vector<int64_t> sizes = {2, 3}, square = {2, 2};
  int32_t sums[4];
  const gk_tensor out = tensor_of(sums, GK_INT32, square);
  const auto gram = [&](Bytes bytes, gk_dtype dtype) {
    const gk_tensor data = tensor_of(bytes.data(), dtype, sizes);
    const gk_operand both = {sizeof both, &data, nullptr, 0, 0, nullptr, nullptr, nullptr, 0, 0};
    const gk_gemm_args args = {sizeof args, &both,   &both,   &out, nullptr,
                               nullptr,     nullptr, nullptr, 0,    0};
    const bool ran = gk_gemm(&args, nullptr, nullptr, 0, nullptr) == GK_OK;
    return ran ? std::vector<int32_t>(sums, sums + 4) : std::vector<int32_t>();
  };
  report(gram({0x21, 0xf3, 0x70}, GK_INT4) == std::vector{14, 20, 20, 50},
         "int4 rows 1 2 3 and -1 0 7 share a byte");
  report(gram({0b11'101'011}, GK_BINARY) == std::vector{0, 2, 2, 0},
         "binary rows 1 1 0 and 1 0 1 share a byte");
}
