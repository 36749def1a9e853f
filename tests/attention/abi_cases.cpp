// This family's calls of the C ABI, which tests/packaging runs.
#include "../packaging/abi_contract.h"

ABI_CASE(attention_operations) {
  constexpr int64_t kBatch = 2, kHeads = 4, kKvHeads = 2, kSize = 8;
  const auto heads = [](Call& call, gk_attention_args& args) {
    call.tensor(args.q, GK_BFLOAT16, {kBatch, 3, kHeads, kSize});
    call.tensor(args.k, GK_BFLOAT16, {kBatch, 5, kKvHeads, kSize});
    call.tensor(args.v, GK_BFLOAT16, {kBatch, 5, kKvHeads, kSize});
    call.tensor(args.out, GK_FLOAT32, {kBatch, 3, kHeads, kSize});
    call.tensor(args.lse, GK_FLOAT32, {kBatch, 3, kHeads});
    call.tensor(args.sinks, GK_FLOAT32, {kHeads});
    call.tensor(args.alibi_slopes, GK_FLOAT32, {kBatch, kHeads});
  };
  CHECK_OPERATION(attention, { heads(call, args); });
  CHECK_OPERATION(attention_backward, {
    heads(call, *call.link(args.forward, gk_attention_args{}));
    call.tensor(args.d_out, GK_FLOAT32, {kBatch, 3, kHeads, kSize});
    call.tensor(args.d_lse, GK_FLOAT32, {kBatch, 3, kHeads});
    call.tensor(args.d_q, GK_FLOAT32, {kBatch, 3, kHeads, kSize});
    call.tensor(args.d_k, GK_FLOAT32, {kBatch, 5, kKvHeads, kSize});
    call.tensor(args.d_v, GK_FLOAT32, {kBatch, 5, kKvHeads, kSize});
    call.tensor(args.d_sinks, GK_FLOAT32, {kHeads});
  });
  const auto caches = [](Call& call, auto& args) {
    call.tensor(args.k_cache, GK_FLOAT8_E4M3, {3, 4, kKvHeads, kSize});
    call.tensor(args.v_cache, GK_FLOAT32, {3, 4, kKvHeads, kSize});
    call.tensor(args.page_table, GK_INT32, {kBatch, 2});
    call.tensor(args.lengths, GK_INT32, {kBatch});
    call.tensor(args.k_scale, GK_FLOAT32, {kKvHeads});
    call.tensor(args.v_scale, GK_FLOAT32, {kKvHeads});
  };
  CHECK_OPERATION(paged_attention, {
    caches(call, args);
    call.tensor(args.q, GK_FLOAT32, {kBatch, 2, kHeads, kSize});
    call.tensor(args.out, GK_FLOAT32, {kBatch, 2, kHeads, kSize});
    call.tensor(args.lse, GK_FLOAT32, {kBatch, 2, kHeads});
    call.tensor(args.sinks, GK_FLOAT32, {kHeads});
  });
  CHECK_OPERATION(paged_attention, {
    caches(call, args);
    call.tensor(args.q, GK_FLOAT32, {kRows, kHeads, kSize});
    call.tensor(args.out, GK_FLOAT32, {kRows, kHeads, kSize});
    call.tensor(args.cu_seqlens_q, GK_INT32, {kBatch + 1});
  });
  CHECK_OPERATION(append_kv, {
    caches(call, args);
    call.tensor(args.k, GK_FLOAT32, {kBatch, 2, kKvHeads, kSize});
    call.tensor(args.v, GK_FLOAT32, {kBatch, 2, kKvHeads, kSize});
  });
  const auto angles = [](Call& call, auto& args) {
    call.tensor(args.cos, GK_FLOAT32, {5, kSize / 2});
    call.tensor(args.sin, GK_FLOAT32, {5, kSize / 2});
    call.tensor(args.positions, GK_INT32, {kBatch, 2});
    call.tensor(args.out, GK_FLOAT32, {kBatch, 2, kHeads, kSize});
  };
  CHECK_OPERATION(rope, {
    angles(call, args);
    call.tensor(args.x, GK_FLOAT32, {kBatch, 2, kHeads, kSize});
  });
  CHECK_OPERATION(rope_append, {
    caches(call, args);
    angles(call, args);
    call.tensor(args.q, GK_FLOAT32, {kBatch, 2, kHeads, kSize});
    call.tensor(args.k, GK_FLOAT32, {kBatch, 2, kKvHeads, kSize});
    call.tensor(args.v, GK_FLOAT32, {kBatch, 2, kKvHeads, kSize});
    call.tensor(args.q_weight, GK_FLOAT32, {kSize});
    call.tensor(args.k_weight, GK_FLOAT32, {kSize});
  });
  CHECK_OPERATION(merge_attention, {
    call.tensor(args.outputs, GK_FLOAT32, {3, kRows, kHeads, kSize});
    call.tensor(args.lses, GK_FLOAT32, {3, kRows, kHeads});
    call.tensor(args.out, GK_FLOAT32, {kRows, kHeads, kSize});
    call.tensor(args.lse, GK_FLOAT32, {kRows, kHeads});
  });
}
