// This family's calls of the C ABI, which tests/packaging runs.
#include "../packaging/abi_contract.h"

namespace {

void sparse_weight(Call& call, const gk_operand*& slot, const gk_tensor*& indices) {
  gk_operand* kept = call.link(slot, {});
  call.tensor(kept->data, GK_FLOAT8_E4M3, {kCols, kDepth / 2});
  call.tensor(kept->scale, GK_FLOAT32, {kCols, (kDepth + 127) / 128});
  call.tensor(indices, GK_UINT8, {kCols, kDepth / 8});
}

}  // namespace

ABI_CASE(sparse_operations) {
  CHECK_OPERATION(sparse_gemm, {
    call.operand(args.a, {kRows, kDepth});
    sparse_weight(call, args.b, args.indices);
    call.tensor(args.out, GK_FLOAT32, {kRows, kCols});
    call.tensor(args.bias, GK_FLOAT32, {kCols});
    call.tensor(args.c, GK_FLOAT32, {kRows, kCols});
  });
  CHECK_OPERATION(sparse_linear, {
    call.tensor(args.x, GK_FLOAT32, {kRows, kDepth});
    sparse_weight(call, args.weight, args.indices);
    call.tensor(args.out, GK_FLOAT32, {kRows, kCols});
    call.tensor(args.bias, GK_FLOAT32, {kCols});
    call.tensor(args.norm_weight, GK_FLOAT32, {kDepth});
    call.tensor(args.residual, GK_FLOAT32, {kRows, kCols});
  });
  CHECK_OPERATION(sparse_dequantize, {
    sparse_weight(call, args.q, args.indices);
    call.tensor(args.out, GK_FLOAT32, {kCols, kDepth});
  });
}
