#include "abi/gate.h"

#include <cmath>

#include "abi/sized_struct.h"

namespace gk::api {
namespace {

float read_limit(const char* name, const float* limit) {
  if (limit == nullptr) return Gate::kNoLimit;
  if (std::isnan(*limit)) bad_value("activation.", name, " is NaN, but must be a number");
  return *limit;
}

float not_negative(const char* name, float value) {
  if (value < 0.0f) bad_value("activation.", name, " is ", value, ", but must not be negative");
  return value;
}

}  // namespace

Gate read_gate(const gk_gated_activation* given) {
  Gate gate;
  if (given == nullptr) return gate;
  const gk_gated_activation fields = read_struct("activation", given);
  if (fields.function != 0) gate.activation = read_activation(fields.function);
  if (fields.alpha) gate.alpha = read_finite("activation.alpha", *fields.alpha);
  gate.gate_limit = read_limit("gate_limit", fields.gate_limit);
  gate.activated_limit = read_limit("activated_limit", fields.activated_limit);
  gate.up_limit = not_negative("up_limit", read_limit("up_limit", fields.up_limit));
  gate.up_offset = read_finite("activation.up_offset", fields.up_offset);
  gate.gate_cap = not_negative("gate_cap", read_finite("activation.gate_cap", fields.gate_cap));
  gate.up_cap = not_negative("up_cap", read_finite("activation.up_cap", fields.up_cap));
  if (gate.activation != Activation::silu && (gate.alpha != 1.0f || gate.gate_cap != 0.0f)) {
    bad_value("activation sets alpha or gate_cap, but only silu takes them");
  }
  return gate;
}

}  // namespace gk::api
