// This family's calls of the C ABI, which tests/packaging runs.
#include "../packaging/abi_contract.h"

ABI_CASE(moe_operations) {
  CHECK_OPERATION(route, {
    call.tensor(args.logits, GK_FLOAT32, {kRows, kExperts});
    call.tensor(args.expert_ids, GK_INT32, {kRows, kTop});
    call.tensor(args.expert_weights, GK_FLOAT32, {kRows, kTop});
    call.tensor(args.bias, GK_FLOAT32, {kExperts});
  });
  CHECK_OPERATION(moe, {
    call.tensor(args.x, GK_FLOAT32, {kRows, kDepth});
    call.operand(args.gate_up, {kExperts, 2 * kInner, kDepth});
    call.operand(args.down, {kExperts, kDepth, kInner});
    call.tensor(args.expert_ids, GK_INT32, {kRows, kTop});
    call.tensor(args.expert_weights, GK_FLOAT32, {kRows, kTop});
    call.tensor(args.out, GK_FLOAT32, {kRows, kDepth});
    call.link(args.activation, {});
  });
  CHECK_OPERATION(moe, {
    call.tensor(args.x, GK_FLOAT32, {kRows, kDepth});
    call.packed_weights(args.gate_up, {kExperts, 2 * kInner, kDepth});
    call.packed_weights(args.down, {kExperts, kDepth, kInner});
    call.tensor(args.expert_ids, GK_INT32, {kRows, kTop});
    call.tensor(args.expert_weights, GK_FLOAT32, {kRows, kTop});
    call.tensor(args.out, GK_FLOAT32, {kRows, kDepth});
  });
  CHECK_OPERATION(moe, {
    call.tensor(args.x, GK_FLOAT32, {kRows, kDepth});
    call.operand(args.gate_up, {kExperts, kInner, kDepth});
    call.operand(args.down, {kExperts, kDepth, kInner});
    call.tensor(args.expert_ids, GK_INT32, {kRows, kTop});
    call.tensor(args.expert_weights, GK_FLOAT32, {kRows, kTop});
    call.tensor(args.out, GK_FLOAT32, {kRows, kDepth});
    args.ungated = 1;
  });
}

ABI_CASE(custom_gate) {
  const std::vector<int64_t> one = {1, 1}, first_sizes = {1, 2, 1}, second_sizes = {1, 1, 1};
  float x = 2, first[] = {3, 5}, second = 7, weight = 1, y = 0;
  int32_t id = 0, answer = 0;
  const gk_tensor input = tensor_of(&x, GK_FLOAT32, one), out = tensor_of(&y, GK_FLOAT32, one);
  const gk_tensor ids = tensor_of(&id, GK_INT32, one),
                  weights = tensor_of(&weight, GK_FLOAT32, one);
  const gk_tensor data[] = {tensor_of(first, GK_FLOAT32, first_sizes),
                            tensor_of(&second, GK_FLOAT32, second_sizes)};
  const gk_operand gate_up = {sizeof gate_up, &data[0], nullptr, 0, 0,
                              nullptr,        nullptr,  nullptr, 0, 0},
                   down = {sizeof down, &data[1], nullptr, 0, 0, nullptr, nullptr, nullptr, 0, 0};
  const auto subtract = [](void* user_data, const gk_tensor* gate, const gk_tensor* up,
                           const gk_operand* inner, void*) {
    *static_cast<float*>(inner->data->data) =
        *static_cast<float*>(up->data) - *static_cast<float*>(gate->data);
    return *static_cast<int32_t*>(user_data);
  };
  gk_moe_args args = {sizeof args, &input,  &gate_up, &down, &ids,     &weights, &out,
                      nullptr,     nullptr, nullptr,  0,     subtract, &answer,  0};
  Bytes workspace(1 << 16);
  const auto run = [&] {
    return gk_moe(&args, nullptr, workspace.data(), workspace.size(), nullptr);
  };
  report(run() == GK_OK && y == (10 - 6) * 7, "moe uses a custom gate");
  args.struct_size = offsetof(gk_moe_args, ungated);
  args.ungated = 1;
  y = 0;
  report(run() == GK_OK && y == (10 - 6) * 7, "a caller that knows no `ungated` has a gate");
  answer = 3;
  report(run() == GK_DEVICE_ERROR && strstr(gk_last_error(), "returned 3"),
         "its failure ends the run");
  gk_gated_activation activation{};
  activation.struct_size = sizeof activation;
  args.activation = &activation;
  report(run() == GK_INVALID_VALUE, "a custom gate beside an activation is refused");
}
