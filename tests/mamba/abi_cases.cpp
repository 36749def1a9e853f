// This family's calls of the C ABI, which tests/packaging runs.
#include "../packaging/abi_contract.h"

namespace mamba_cases {

using Sizes = std::vector<int64_t>;
const Sizes kLines{2, 6, 5}, kFilter{6, 4}, kKept{2, 6, 3};
const Sizes kHeads{1, 5, 4, 3}, kSteps{1, 5, 4}, kGroups{1, 5, 2, 7}, kStates{1, 4, 3, 7};

void floats(Call& call, const Sizes& sizes, std::initializer_list<const gk_tensor**> slots) {
  for (const gk_tensor** slot : slots) call.tensor(*slot, GK_FLOAT32, sizes);
}

void link(Call& call, const gk_conv_inputs*& slot) {
  gk_conv_inputs& in = *call.link(slot, {});
  floats(call, kLines, {&in.x});
  floats(call, kFilter, {&in.weight});
  floats(call, {6}, {&in.bias});
  floats(call, kKept, {&in.initial_states});
  call.tensor(in.seq_idx, GK_INT32, {2, 5});
  in.activation = GK_SILU;
}

void link(Call& call, const gk_state_scan_inputs*& slot) {
  gk_state_scan_inputs& in = *call.link(slot, {});
  floats(call, kHeads, {&in.x, &in.z});
  floats(call, kSteps, {&in.dt});
  floats(call, {4}, {&in.A, &in.D, &in.dt_bias});
  floats(call, kGroups, {&in.B, &in.C});
  floats(call, kStates, {&in.initial_states});
  call.tensor(in.seq_idx, GK_INT32, {1, 5});
  in.form = GK_CHUNK_SCAN;
}

void link(Call& call, const gk_gated_norm_inputs*& slot) {
  gk_gated_norm_inputs& in = *call.link(slot, {});
  floats(call, kFilter, {&in.x, &in.z});
  floats(call, {4}, {&in.weight, &in.bias});
  in.group_size = 2;
  in.norm_before_gate = 1;
}

ABI_CASE(mamba_convolutions) {
  CHECK_OPERATION(causal_conv, {
    link(call, args.inputs);
    floats(call, kLines, {&args.out});
    floats(call, kKept, {&args.final_states});
  });
  CHECK_OPERATION(causal_conv_backward, {
    link(call, args.inputs);
    floats(call, kLines, {&args.d_out, &args.d_x});
    floats(call, kKept, {&args.d_final_states, &args.d_initial_states});
    floats(call, kFilter, {&args.d_weight});
    floats(call, {6}, {&args.d_bias});
  });
  CHECK_OPERATION(causal_conv_update, {
    floats(call, kLines, {&args.x, &args.out});
    floats(call, kKept, {&args.conv_state});
    floats(call, kFilter, {&args.weight});
    floats(call, {6}, {&args.bias});
    call.tensor(args.cache_seqlens, GK_INT32, {2});
    call.tensor(args.conv_state_indices, GK_INT64, {2});
  });
}

ABI_CASE(mamba_scans) {
  CHECK_OPERATION(state_scan, {
    link(call, args.inputs);
    floats(call, kHeads, {&args.out});
    floats(call, kStates, {&args.final_states, &args.varlen_states});
    call.tensor(args.cu_seqlens, GK_INT32, {2});
  });
  CHECK_OPERATION(state_scan_backward, {
    link(call, args.inputs);
    floats(call, kHeads, {&args.d_out, &args.d_x, &args.d_z});
    floats(call, kSteps, {&args.d_dt});
    floats(call, {4}, {&args.d_A, &args.d_D, &args.d_dt_bias});
    floats(call, kGroups, {&args.d_B, &args.d_C});
    floats(call, kStates, {&args.d_final_states, &args.d_initial_states});
  });
  CHECK_OPERATION(state_update, {
    floats(call, {2, 4, 3, 7}, {&args.state});
    floats(call, {2, 4, 3}, {&args.x, &args.dt, &args.z, &args.out});
    floats(call, {4, 3, 7}, {&args.A});
    floats(call, {2, 2, 7}, {&args.B, &args.C});
    floats(call, {4, 3}, {&args.D, &args.dt_bias});
    call.tensor(args.state_batch_indices, GK_INT32, {2});
  });
}

ABI_CASE(mamba_norms) {
  CHECK_OPERATION(gated_norm, {
    link(call, args.inputs);
    floats(call, kFilter, {&args.out});
  });
  CHECK_OPERATION(gated_norm_backward, {
    link(call, args.inputs);
    floats(call, kFilter, {&args.d_out, &args.d_x, &args.d_z});
    floats(call, {4}, {&args.d_weight, &args.d_bias});
  });
}

}  // namespace mamba_cases
