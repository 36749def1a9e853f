// This family's calls of the C ABI, which tests/packaging runs.
#include "../packaging/abi_contract.h"

ABI_CASE(sampling_operations) {
  CHECK_OPERATION(sample, {
    call.tensor(args.logits, GK_FLOAT32, {kRows, kCols});
    call.tensor(args.random, GK_INT64, {kRows});
    call.tensor(args.ids, GK_INT64, {kRows});
    call.tensor(args.row_temperature, GK_FLOAT32, {kRows});
    call.tensor(args.row_top_k, GK_INT32, {kRows});
    call.tensor(args.row_top_p, GK_FLOAT32, {kRows});
    call.tensor(args.row_min_p, GK_FLOAT32, {kRows});
  });
  CHECK_OPERATION(verify_draft, {
    call.tensor(args.draft_ids, GK_INT32, {kRows, kTop});
    call.tensor(args.draft_probs, GK_FLOAT32, {kRows, kTop, kCols});
    call.tensor(args.target_probs, GK_FLOAT32, {kRows, kTop + 1, kCols});
    call.tensor(args.random, GK_INT64, {kRows, kTop + 1});
    call.tensor(args.ids, GK_INT64, {kRows, kTop + 1});
    call.tensor(args.accepted, GK_INT64, {kRows});
  });
}
