// This family's calls of the C ABI, which tests/packaging runs.
#include "../packaging/abi_contract.h"

ABI_CASE(tensor_operations) {
  CHECK_OPERATION(elementwise, {
    static const double two = 2;
    args.op = GK_OP_ADDCMUL;
    call.tensor(args.out, GK_FLOAT32, {kRows, kCols});
    call.tensor(call.link(args.a, {})->tensor, GK_FLOAT32, {kRows, kCols});
    call.tensor(call.link(args.b, {})->tensor, GK_FLOAT32, {kCols});
    call.link(args.c, {})->real = &two;
    call.link(args.factor, {})->real = &two;
  });
  CHECK_OPERATION(reduce, {
    args.op = GK_REDUCE_SUM;
    args.axes = 1;
    call.tensor(args.x, GK_FLOAT32, {kRows, kCols});
    call.tensor(args.out, GK_FLOAT32, {kCols});
  });
  CHECK_OPERATION(scan, {
    args.op = GK_REDUCE_AMAX;
    call.tensor(args.x, GK_FLOAT32, {kRows, kCols});
    call.tensor(args.out, GK_FLOAT32, {kRows, kCols});
    call.tensor(args.indices, GK_INT64, {kRows, kCols});
  });
  CHECK_OPERATION(softmax, {
    for (auto* slot : {&args.x, &args.out}) call.tensor(*slot, GK_FLOAT32, {kRows, kCols});
  });
  CHECK_OPERATION(softmax_backward, {
    for (auto* slot : {&args.y, &args.grad_y, &args.grad_x})
      call.tensor(*slot, GK_FLOAT32, {kRows, kCols});
  });
  CHECK_OPERATION(normalize, {
    args.axes = 2;
    for (auto* slot : {&args.x, &args.out}) call.tensor(*slot, GK_FLOAT32, {kRows, kCols});
    for (auto* slot : {&args.weight, &args.bias}) call.tensor(*slot, GK_FLOAT32, {kCols});
    for (auto* slot : {&args.mean, &args.variance}) call.tensor(*slot, GK_FLOAT32, {kRows});
  });
  CHECK_OPERATION(normalize_backward, {
    args.axes = 2;
    for (auto* slot : {&args.x, &args.grad_out, &args.grad_x})
      call.tensor(*slot, GK_FLOAT32, {kRows, kCols});
    for (auto* slot : {&args.weight, &args.grad_weight, &args.grad_bias})
      call.tensor(*slot, GK_FLOAT32, {kCols});
  });
  CHECK_OPERATION(index_select, {
    call.tensor(args.x, GK_INT32, {kRows, kCols});
    call.tensor(args.index, GK_INT64, {kTop});  // outside x, which gives zeros
    call.tensor(args.out, GK_INT32, {kTop, kCols});
  });
  CHECK_OPERATION(index_copy, {
    for (auto* slot : {&args.x, &args.out}) call.tensor(*slot, GK_FLOAT32, {kRows, kCols});
    call.tensor(args.index, GK_INT32, {kTop});
    call.tensor(args.source, GK_FLOAT32, {kTop, kCols});
    memset(args.source->data, 0, kTop * kCols * sizeof(float));
  });
}
