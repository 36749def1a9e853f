// A gated activation of the caller's own.
#pragma once

#include "abi/view.h"
#include "ops/moe/problem.h"

namespace gk::api {

// Shows a back end's scratch matrices to the caller's function as tensors.
class CallersGate final : public CustomGate {
 public:
  CallersGate(const gk_moe_args& args, const Reader& reader)
      : function_(args.custom_gate), user_data_(args.user_data), reader_(reader) {}

  void apply(const Matrix& gate, const Matrix& up, const Operand& out, void* stream) const override;

 private:
  decltype(gk_moe_args::custom_gate) function_;
  void* user_data_;
  const Reader& reader_;
};

}  // namespace gk::api
