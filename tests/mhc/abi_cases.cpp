// This family's calls of the C ABI, which tests/packaging runs.
#include "../packaging/abi_contract.h"

ABI_CASE(mhc_operations) {
  const std::vector<int64_t> streams{kRows, 4, kCols}, row{kRows, kCols}, fn{24, 4 * kCols};
  const std::vector<int64_t> post{kRows, 4}, comb{kRows, 4, 4}, saved{kRows, 25};
  CHECK_OPERATION(mhc_pre, {
    call.tensor(args.streams, GK_FLOAT32, streams);
    call.tensor(args.fn, GK_FLOAT32, fn);
    call.tensor(args.scale, GK_FLOAT32, {3});
    call.tensor(args.base, GK_FLOAT32, {24});
    call.tensor(args.post, GK_FLOAT32, post);
    call.tensor(args.comb, GK_FLOAT32, comb);
    call.tensor(args.x, GK_FLOAT32, row);
    call.tensor(args.saved, GK_FLOAT32, saved);
  });
  CHECK_OPERATION(mhc_post, {
    call.tensor(args.y, GK_FLOAT32, row);
    call.tensor(args.streams, GK_FLOAT32, streams);
    call.tensor(args.post, GK_FLOAT32, post);
    call.tensor(args.comb, GK_FLOAT32, comb);
    call.tensor(args.out, GK_FLOAT32, streams);
  });
  CHECK_OPERATION(mhc_pre_backward, {
    call.tensor(args.streams, GK_FLOAT32, streams);
    call.tensor(args.fn, GK_FLOAT32, fn);
    call.tensor(args.scale, GK_FLOAT32, {3});
    call.tensor(args.base, GK_FLOAT32, {24});
    call.tensor(args.saved, GK_FLOAT32, saved);
    call.tensor(args.grad_post, GK_FLOAT32, post);
    call.tensor(args.grad_comb, GK_FLOAT32, comb);
    call.tensor(args.grad_x, GK_FLOAT32, row);
    call.tensor(args.grad_streams, GK_FLOAT32, streams);
    call.tensor(args.grad_fn, GK_FLOAT32, fn);
    call.tensor(args.grad_scale, GK_FLOAT32, {3});
    call.tensor(args.grad_base, GK_FLOAT32, {24});
  });
  CHECK_OPERATION(mhc_post_backward, {
    call.tensor(args.y, GK_FLOAT32, row);
    call.tensor(args.streams, GK_FLOAT32, streams);
    call.tensor(args.post, GK_FLOAT32, post);
    call.tensor(args.comb, GK_FLOAT32, comb);
    call.tensor(args.grad_out, GK_FLOAT32, streams);
    call.tensor(args.grad_y, GK_FLOAT32, row);
    call.tensor(args.grad_streams, GK_FLOAT32, streams);
    call.tensor(args.grad_post, GK_FLOAT32, post);
    call.tensor(args.grad_comb, GK_FLOAT32, comb);
  });
}
