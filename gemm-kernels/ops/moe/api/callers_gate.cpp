#include "ops/moe/api/callers_gate.h"
#include "abi/message.h"

namespace gk::api {

namespace {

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

void CallersGate::apply(const Matrix& gate, const Matrix& up, const Operand& out,
                        void* stream) const {
  const Scales& scales = out.scales;
  const int64_t blocks = ((gate.cols - 1) >> scales.col_shift) + 1;
  const TensorOf data(out.values, reader_);
  const TensorOf scale(
      {scales.data, scales.type, 1, gate.rows, blocks, 0, scales.row_stride, scales.col_stride},
      reader_);
  const int32_t block = scales.col_shift == kWholeAxis ? GK_WHOLE_AXIS : 1 << scales.col_shift;
  const gk_operand operand = {sizeof operand, data,    scale,   1, block,
                              nullptr,        nullptr, nullptr, 0, 0};
  const int32_t failure =
      function_(user_data_, TensorOf(gate, reader_), TensorOf(up, reader_), &operand, stream);
  if (failure != 0) throw Error(Fault::device, text("custom_gate failed, and returned ", failure));
}

}  // namespace gk::api
