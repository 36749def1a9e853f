// The ops of gemm_kernels/_quantize/.
#include "gate.h"
#include "library.h"

namespace gk::binding {
namespace {

// The switches of these ops.
constexpr int kPowerOfTwo = 0, kHighFloor = 1, kSubtractMean = 1, kStraight = 1;

// Quantised data and its scales, both to be written.
class Output {
 public:
  Output(const Tensor& data, const Tensor& scale, int64_t block_rows, int64_t block_cols)
      : data_("data", data),
        scale_("scale", scale),
        fields_{sizeof fields_, data_, scale_, int32_t(block_rows), int32_t(block_cols)} {}
  Output(const Output&) = delete;

  operator const gk_operand*() const { return &fields_; }

 private:
  const View data_, scale_;
  const gk_operand fields_;
};

void quantize(const Tensor& data, const Tensor& scale, const Tensor& x, int64_t flags,
              int64_t block_rows, int64_t block_cols) {
  const Mode mode{flags};
  const View input("x", x);
  invoke(gk_quantize, gk_quantize_workspace_size,
         {.x = input,
          .out = Output(data, scale, block_rows, block_cols),
          .power_of_two = mode.has(kPowerOfTwo),
          .amax_floor = mode.has(kHighFloor) ? 1e-4 : 0.0},
         mode, input);
}

// The results that were not asked for are left alone.
void quantize_transposed(const Tensor& transposed, const Tensor& transposed_scale,
                         const Tensor& data, const Tensor& scale, const Tensor& block_ends,
                         const Tensor& x, int64_t flags, int64_t block_rows,
                         const MaybeTensor& offsets) {
  constexpr int64_t kBlock = 128;
  const Mode mode{flags};
  const View input("x", x), groups("offsets", offsets), ends("block_ends", block_ends);
  const Output straight(data, scale, 1, kBlock);
  invoke(gk_quantize_transposed, gk_quantize_transposed_workspace_size,
         {.x = input,
          .transposed = Output(transposed, transposed_scale, block_rows, kBlock),
          .out = mode.has(kStraight) ? static_cast<const gk_operand*>(straight) : nullptr,
          .offsets = groups,
          .block_ends = offsets ? static_cast<const gk_tensor*>(ends) : nullptr},
         mode, input);
}

void quantize_gated(const Tensor& data, const Tensor& scale, const Tensor& gate, int64_t flags,
                    int64_t block_cols, const Tensor& up, const GateNumbers& activation) {
  const Mode mode{flags};
  const View input("gate", gate);
  invoke(gk_quantize_gated, gk_quantize_gated_workspace_size,
         {.gate = input,
          .up = View("up", up),
          .out = Output(data, scale, 1, block_cols),
          .activation = Gate(mode, activation),
          .power_of_two = mode.has(kPowerOfTwo)},
         mode, input);
}

void normalize(const Tensor& data, const Tensor& scale, const MaybeTensor& sum, const Tensor& x,
               int64_t flags, int64_t block_cols, const MaybeTensor& weight,
               const MaybeTensor& bias, float eps, const MaybeTensor& residual) {
  const Mode mode{flags};
  const View input("x", x);
  invoke(gk_quantize_norm, gk_quantize_norm_workspace_size,
         {.x = input,
          .out = Output(data, scale, 1, block_cols),
          .weight = View("weight", weight),
          .bias = View("bias", bias),
          .residual = View("residual", residual),
          .sum = View("sum", sum),
          .eps = &eps,
          .subtract_mean = mode.has(kSubtractMean),
          .power_of_two = mode.has(kPowerOfTwo)},
         mode, input);
}

void quantize_norm(const Tensor& data, const Tensor& scale, const Tensor& x, int64_t flags,
                   int64_t block_cols, const MaybeTensor& weight, const MaybeTensor& bias,
                   double eps) {
  normalize(data, scale, {}, x, flags, block_cols, weight, bias, eps, {});
}

void quantize_norm_of_sum(const Tensor& data, const Tensor& scale, const Tensor& sum,
                          const Tensor& x, int64_t flags, int64_t block_cols,
                          const MaybeTensor& weight, const MaybeTensor& bias, double eps,
                          const MaybeTensor& residual) {
  normalize(data, scale, sum, x, flags, block_cols, weight, bias, eps, residual);
}

void plain_norm(const Tensor& out, const MaybeTensor& sum, const Tensor& x, int64_t flags,
                const MaybeTensor& weight, const MaybeTensor& bias, float eps, float weight_offset,
                const MaybeTensor& residual) {
  const Mode mode{flags};
  const View input("x", x);
  invoke(gk_norm, gk_norm_workspace_size,
         {.x = input,
          .out = View("out", out),
          .weight = View("weight", weight),
          .bias = View("bias", bias),
          .residual = View("residual", residual),
          .sum = View("sum", sum),
          .eps = &eps,
          .subtract_mean = mode.has(kSubtractMean),
          .weight_offset = weight_offset},
         mode, input);
}

void norm(const Tensor& out, const Tensor& x, int64_t flags, const MaybeTensor& weight,
          const MaybeTensor& bias, double eps, double weight_offset) {
  plain_norm(out, {}, x, flags, weight, bias, eps, weight_offset, {});
}

void norm_of_sum(const Tensor& out, const Tensor& sum, const Tensor& x, int64_t flags,
                 const MaybeTensor& weight, const MaybeTensor& bias, double eps,
                 double weight_offset, const MaybeTensor& residual) {
  plain_norm(out, sum, x, flags, weight, bias, eps, weight_offset, residual);
}

void dequantize(const Tensor& out, const Tensor& q, const MaybeTensor& scale,
                const MaybeTensor& zero_point, const MaybeTensor& order,
                const MaybeTensor& global_scale, int64_t packing, int64_t flags) {
  const Input input({"q", q}, {"q.scale", scale}, {packing}, {"q.zero_point", zero_point},
                    {"q.order", order}, {"q.global_scale", global_scale});
  invoke(gk_dequantize, gk_dequantize_workspace_size, {.q = input, .out = View("out", out)},
         {flags}, input.data());
}

}  // namespace

#define OUTPUT "Tensor(a!) data, Tensor(b!) scale"
#define NORM "Tensor x, int flags, int block_cols, Tensor? weight, Tensor? bias, float eps"
#define PLAIN_NORM \
  "Tensor x, int flags, Tensor? weight, Tensor? bias, float eps, float weight_offset"

// clang-format off
GK_SCHEMAS(ops) {
  ops.def("quantize_out(" OUTPUT ", Tensor x, int flags, int block_rows, int block_cols) -> ()");
  ops.def("quantize_transposed_out(Tensor(c!) transposed, Tensor(d!) transposed_scale, " OUTPUT
          ", Tensor(e!) block_ends, Tensor x, int flags, int block_rows, Tensor? offsets) -> ()");
  ops.def("quantize_gated_out(" OUTPUT ", Tensor gate, int flags, int block_cols, Tensor up, "
          "float[]? activation) -> ()");
  ops.def("quantize_norm_out(" OUTPUT ", " NORM ") -> ()");
  ops.def("quantize_norm_of_sum_out(" OUTPUT ", Tensor(c!) total, " NORM
          ", Tensor? residual) -> ()");
  ops.def("norm_out(Tensor(a!) out, " PLAIN_NORM ") -> ()");
  ops.def("norm_of_sum_out(Tensor(a!) out, Tensor(b!) total, " PLAIN_NORM ", Tensor? residual) -> ()");
  ops.def("dequantize_out(Tensor(a!) out, " GK_PARTS("q") ", int flags) -> ()");
}
// clang-format on

GK_KERNELS(ops) {
  ops.impl("quantize_out", TORCH_BOX(&quantize));
  ops.impl("quantize_transposed_out", TORCH_BOX(&quantize_transposed));
  ops.impl("quantize_gated_out", TORCH_BOX(&quantize_gated));
  ops.impl("quantize_norm_out", TORCH_BOX(&quantize_norm));
  ops.impl("quantize_norm_of_sum_out", TORCH_BOX(&quantize_norm_of_sum));
  ops.impl("norm_out", TORCH_BOX(&norm));
  ops.impl("norm_of_sum_out", TORCH_BOX(&norm_of_sum));
  ops.impl("dequantize_out", TORCH_BOX(&dequantize));
}

}  // namespace gk::binding
