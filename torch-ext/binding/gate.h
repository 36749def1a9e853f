// A gated activation, as the C ABI takes it.
#pragma once

#include <vector>

#include "invoke.h"

namespace gk::binding {

using GateNumbers = std::optional<std::vector<double>>;  // of a GatedActivation, in its order

class Gate {
 public:
  Gate(Mode mode, const GateNumbers& given) {
    if (given) {
      for (size_t i = 0; i < std::size(numbers_); ++i) numbers_[i] = given->at(i);
      fields_ = {0, &numbers_[0], &numbers_[1], &numbers_[2], &numbers_[3],
                 0, numbers_[4],  numbers_[5],  numbers_[6]};
    }
    fields_.struct_size = sizeof fields_;
    fields_.function = mode.function();
  }
  Gate(const Gate&) = delete;

  operator const gk_gated_activation*() const { return &fields_; }

 private:
  float numbers_[7];
  gk_gated_activation fields_{};
};

}  // namespace gk::binding
