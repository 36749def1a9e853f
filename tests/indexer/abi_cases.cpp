// This family's calls of the C ABI, which tests/packaging runs.
#include "../packaging/abi_contract.h"

ABI_CASE(indexer_operations) {
  CHECK_OPERATION(indexer_logits, {
    call.tensor(args.q, GK_FLOAT8_E4M3, {kRows, kTop, kInner});
    call.tensor(args.keys, GK_FLOAT8_E4M3, {kCols, kInner});
    call.tensor(args.key_scale, GK_FLOAT32, {kCols});
    call.tensor(args.weights, GK_FLOAT32, {kRows, kTop});
    call.tensor(args.starts, GK_INT32, {kRows});
    call.tensor(args.ends, GK_INT64, {kRows});
    call.tensor(args.out, GK_FLOAT32, {kRows, kCols});
    args.fill_unused = 1;
  });
  CHECK_OPERATION(paged_indexer_logits, {
    call.tensor(args.q, GK_FLOAT8_E4M3, {kRows, kTop, kInner});
    call.tensor(args.cache, GK_UINT8, {2, 5, 1, kInner + 4});
    call.tensor(args.weights, GK_FLOAT32, {kRows, kTop});
    call.tensor(args.lengths, GK_INT64, {kRows / 2, 2});
    call.tensor(args.page_table, GK_INT32, {kRows / 2, 3});
    call.tensor(args.out, GK_FLOAT32, {kRows, kCols});
  });
}
