#include "api/gate.h"

#include <cmath>

#include "api/sized_struct.h"

namespace gk::api {
namespace {

float read_limit(const char* name, const float* limit) {
  if (limit == nullptr) return Gate::kNoLimit;
  if (std::isnan(*limit)) bad_value("activation.", name, " is NaN, but must be a number");
  return *limit;
}

float read_finite(const char* name, float value) {
  if (!std::isfinite(value)) bad_value("activation.", name, " is ", value, ", but must be finite");
  return value;
}

float not_negative(const char* name, float value) {
  if (value < 0.0f) bad_value("activation.", name, " is ", value, ", but must not be negative");
  return value;
}

class TensorOf {
 public:
  TensorOf(const Matrix& matrix, const Reader& reader)
      : sizes_{matrix.rows, matrix.cols},
        strides_{matrix.row_stride, matrix.col_stride},
        tensor_{sizeof tensor_,
                matrix.data,
                code_of(matrix.type),
                reader.device_type(),
                reader.device_index(),
                2,
                sizes_,
                strides_} {}
  TensorOf(const TensorOf&) = delete;

  operator const gk_tensor*() const { return tensor_.dtype != 0 ? &tensor_ : nullptr; }

 private:
  int64_t sizes_[2], strides_[2];
  gk_tensor tensor_;
};

}  // namespace

Gate read_gate(const gk_gated_activation* given) {
  Gate gate;
  if (given == nullptr) return gate;
  const gk_gated_activation fields = read_struct("activation", given);
  if (fields.function != 0) gate.activation = read_activation(fields.function);
  if (fields.alpha) gate.alpha = read_finite("alpha", *fields.alpha);
  gate.gate_limit = read_limit("gate_limit", fields.gate_limit);
  gate.activated_limit = read_limit("activated_limit", fields.activated_limit);
  gate.up_limit = not_negative("up_limit", read_limit("up_limit", fields.up_limit));
  gate.up_offset = read_finite("up_offset", fields.up_offset);
  gate.gate_cap = not_negative("gate_cap", read_finite("gate_cap", fields.gate_cap));
  gate.up_cap = not_negative("up_cap", read_finite("up_cap", fields.up_cap));
  if (gate.activation != Activation::silu && (gate.alpha != 1.0f || gate.gate_cap != 0.0f)) {
    bad_value("activation sets alpha or gate_cap, but only silu takes them");
  }
  return gate;
}

void CallersGate::apply(const Matrix& gate, const Matrix& up, const Operand& out,
                        void* stream) const {
  const Scales& scales = out.scales;
  const int64_t blocks = ((gate.cols - 1) >> scales.col_shift) + 1;
  const TensorOf data(out.values, reader_);
  const TensorOf scale(
      {scales.data, scales.type, 1, gate.rows, blocks, 0, scales.row_stride, scales.col_stride},
      reader_);
  const int32_t block = scales.col_shift == kWholeAxis ? GK_WHOLE_AXIS : 1 << scales.col_shift;
  const gk_operand operand = {sizeof operand, data, scale, 1, block, nullptr, nullptr};
  const int32_t failure =
      function_(user_data_, TensorOf(gate, reader_), TensorOf(up, reader_), &operand, stream);
  if (failure != 0) throw Error(Fault::device, text("custom_gate failed, and returned ", failure));
}

}  // namespace gk::api
