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

ABI_CASE(library_calls) {
  static const int64_t window[] = {3};
  CHECK_OPERATION(convolve, {
    call.runs_only_on_cuda();
    call.tensor(args.x, GK_FLOAT32, {2, 4, 9});
    call.tensor(args.weight, GK_FLOAT32, {6, 4, 3});
    call.tensor(args.y, GK_FLOAT32, {2, 6, 7});
    call.tensor(args.bias, GK_FLOAT32, {6});
  });
  CHECK_OPERATION(pool, {
    call.runs_only_on_cuda();
    call.tensor(args.x, GK_FLOAT32, {2, 4, 9});
    call.tensor(args.out, GK_FLOAT32, {2, 4, 3});
    args.window = window;
  });
  CHECK_OPERATION(factorize, {
    call.runs_only_on_cuda();
    args.kind = GK_LU;
    for (auto* slot : {&args.a, &args.factors}) call.tensor(*slot, GK_FLOAT32, {2, 5, 4});
    call.tensor(args.pivots, GK_INT32, {2, 4});
    call.tensor(args.status, GK_INT32, {2});
  });
  CHECK_OPERATION(apply_factors, {
    call.runs_only_on_cuda();
    args.kind = GK_QR;
    for (auto* slot : {&args.factors, &args.b, &args.out}) call.tensor(*slot, GK_FLOAT32, {5, 4});
    call.tensor(args.tau, GK_FLOAT32, {4});
  });
  CHECK_OPERATION(svd, {
    call.runs_only_on_cuda();
    for (auto* slot : {&args.a, &args.u, &args.vh}) call.tensor(*slot, GK_FLOAT32, {2, 4, 4});
    call.tensor(args.values, GK_FLOAT32, {2, 4});
    call.tensor(args.status, GK_INT32, {2});
  });
  CHECK_OPERATION(eigh, {
    call.runs_only_on_cuda();
    for (auto* slot : {&args.a, &args.vectors}) call.tensor(*slot, GK_FLOAT32, {2, 4, 4});
    call.tensor(args.values, GK_FLOAT32, {2, 4});
    call.tensor(args.status, GK_INT32, {2});
  });
  CHECK_OPERATION(fft, {
    call.runs_only_on_cuda();
    args.transform = GK_FFT_OF_REALS, args.axes = 1;
    call.tensor(args.x, GK_FLOAT32, {3, 8});
    call.tensor(args.out, GK_FLOAT32, {3, 5, 2});
  });
  CHECK_OPERATION(random, {
    call.runs_only_on_cuda();
    call.tensor(args.out, GK_FLOAT32, {3, 8});
  });
}
