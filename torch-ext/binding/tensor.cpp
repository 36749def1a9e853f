// The ops of gemm_kernels/tensor/.
#include <vector>

#include "library.h"

namespace gk::binding {
namespace {

// A line for each row of the table: name, code, types, operands and their names.
std::string elementwise_table() {
#define GK_OP_LINE(NAME, name, code, types, operands, names) \
  #name " " #code " " #types " " #operands " " names "\n"
  return GK_ELEMENTWISE_TABLE(GK_OP_LINE);
#undef GK_OP_LINE
}

// Switches 2i and 2i + 1 say that value i is the next of `reals`, or of `integers`. The fourth
// value is the factor.
void elementwise(const Tensor& out, const MaybeTensor& a, const MaybeTensor& b,
                 const MaybeTensor& c, int64_t flags, std::vector<double> reals,
                 std::vector<int64_t> integers) {
  const Mode mode{flags};
  const View views[] = {
      {"the first operand", a}, {"the second operand", b}, {"the third operand", c}, {}};
  const View result("out", out);
  gk_value values[4];
  const gk_value* given[4];
  size_t reals_used = 0, integers_used = 0;
  for (int i = 0; i < 4; ++i) {
    gk_value& value = values[i] = {sizeof value, views[i]};
    if (mode.has(2 * i)) value.real = &reals.at(reals_used++);
    if (mode.has(2 * i + 1)) value.integer = &integers.at(integers_used++);
    given[i] = value.tensor || value.real || value.integer ? &value : nullptr;
  }
  invoke(gk_elementwise, gk_elementwise_workspace_size,
         {.op = mode.function(),
          .out = result,
          .a = given[0],
          .b = given[1],
          .c = given[2],
          .factor = given[3]},
         {}, result);
}

// Beyond any axis, where the cast would wrap.
int32_t axis_of(int64_t dim) { return std::clamp<int64_t>(dim, INT32_MIN, INT32_MAX); }

void reduce(const Tensor& out, const Tensor& input, int64_t flags, int64_t axes, double parameter) {
  const View x("input", input);
  invoke(gk_reduce, gk_reduce_workspace_size,
         {.op = Mode{flags}.function(),
          .axes = uint32_t(axes),
          .x = x,
          .out = View("out", out),
          .parameter = &parameter},
         {flags}, x);
}

void run_scan(const Tensor& out, const View& indices, const Tensor& input, Mode mode, int64_t dim) {
  const View x("input", input);
  invoke(gk_scan, gk_scan_workspace_size,
         {.op = mode.function(),
          .axis = axis_of(dim),
          .x = x,
          .out = View("out", out),
          .indices = indices},
         mode, x);
}

void scan(const Tensor& out, const Tensor& input, int64_t flags, int64_t dim) {
  run_scan(out, {}, input, {flags}, dim);
}

void scan_with_indices(const Tensor& out, const Tensor& indices, const Tensor& input, int64_t flags,
                       int64_t dim) {
  run_scan(out, View("indices", indices), input, {flags}, dim);
}

// Switch 0 asks for the logarithm, here and in the next.
void softmax(const Tensor& out, const Tensor& input, int64_t flags, int64_t dim) {
  const View x("input", input);
  invoke(gk_softmax, gk_softmax_workspace_size,
         {.x = x, .out = View("out", out), .axis = axis_of(dim), .logarithm = Mode{flags}.has(0)},
         {flags}, x);
}

void softmax_backward(const Tensor& grad_x, const Tensor& y, const Tensor& grad_y, int64_t flags,
                      int64_t dim) {
  const View result("y", y);
  invoke(gk_softmax_backward, gk_softmax_backward_workspace_size,
         {.y = result,
          .grad_y = View("grad_y", grad_y),
          .grad_x = View("grad_x", grad_x),
          .axis = axis_of(dim),
          .logarithm = Mode{flags}.has(0)},
         {flags}, result);
}

// Switch 0 asks for an RMS norm.
void run_normalize(const Tensor& out, const Tensor& mean, const Tensor& variance,
                   const Tensor& input, const MaybeTensor& weight, const MaybeTensor& bias,
                   Mode mode, int64_t axes, double eps, bool given) {
  const View x("input", input);
  invoke(gk_normalize, gk_normalize_workspace_size,
         {.x = x,
          .out = View("out", out),
          .weight = View("weight", weight),
          .bias = View("bias", bias),
          .mean = View("mean", mean),
          .variance = View("variance", variance),
          .eps = &eps,
          .axes = uint32_t(axes),
          .rms = mode.has(0),
          .given = given},
         mode, x);
}

void normalize(const Tensor& out, const Tensor& mean, const Tensor& variance, const Tensor& input,
               const MaybeTensor& weight, const MaybeTensor& bias, int64_t flags, int64_t axes,
               double eps) {
  run_normalize(out, mean, variance, input, weight, bias, {flags}, axes, eps, false);
}

void normalize_by(const Tensor& out, const Tensor& input, const MaybeTensor& weight,
                  const MaybeTensor& bias, int64_t flags, int64_t axes, double eps,
                  const Tensor& mean, const Tensor& variance) {
  run_normalize(out, mean, variance, input, weight, bias, {flags}, axes, eps, true);
}

// Switches 1 to 3 say which gradients are wanted. Of `bias`, Python needs only the form.
void normalize_backward(const Tensor& grad_x, const Tensor& grad_weight, const Tensor& grad_bias,
                        const Tensor& input, const MaybeTensor& weight, const MaybeTensor&,
                        int64_t flags, int64_t axes, double eps, const MaybeTensor& mean,
                        const MaybeTensor& variance, const Tensor& grad_out) {
  const Mode mode{flags};
  const View x("input", input);
  invoke(gk_normalize_backward, gk_normalize_backward_workspace_size,
         {.x = x,
          .grad_out = View("grad_out", grad_out),
          .grad_x = mode.has(1) ? View("grad_x", grad_x) : View(),
          .weight = View("weight", weight),
          .grad_weight = mode.has(2) ? View("grad_weight", grad_weight) : View(),
          .grad_bias = mode.has(3) ? View("grad_bias", grad_bias) : View(),
          .mean = View("mean", mean),
          .variance = View("variance", variance),
          .eps = &eps,
          .axes = uint32_t(axes),
          .rms = mode.has(0)},
         mode, x);
}

void index_select(const Tensor& out, const Tensor& input, int64_t dim, const Tensor& index) {
  const View x("input", input);
  invoke(gk_index_select, gk_index_select_workspace_size,
         {.x = x, .index = View("index", index), .out = View("out", out), .axis = axis_of(dim)}, {},
         x);
}

// Without an input, `out` changes in place.
void index_copy(const Tensor& out, const MaybeTensor& input, int64_t dim, const Tensor& index,
                const Tensor& source) {
  const View x("input", input), slices("source", source);
  invoke(gk_index_copy, gk_index_copy_workspace_size,
         {.x = x,
          .index = View("index", index),
          .source = slices,
          .out = View("out", out),
          .axis = axis_of(dim)},
         {}, slices);
}

}  // namespace

#define GK_NORM_INPUTS "Tensor input, Tensor? weight, Tensor? bias, int flags, int axes, float eps"

// clang-format off
GK_SCHEMAS(ops) {
  ops.def("elementwise_table() -> str");
  ops.def("elementwise_out(Tensor(a!) out, Tensor? a, Tensor? b, Tensor? c, int flags, "
          "float[] reals, int[] integers) -> ()");
  ops.def("reduce_out(Tensor(a!) out, Tensor input, int flags, int axes, float parameter) -> ()");
  ops.def("scan_out(Tensor(a!) out, Tensor input, int flags, int dim) -> ()");
  ops.def("scan_with_indices_out(Tensor(a!) out, Tensor(b!) indices, Tensor input, int flags, "
          "int dim) -> ()");
  ops.def("softmax_out(Tensor(a!) out, Tensor input, int flags, int dim) -> ()");
  ops.def("softmax_backward_out(Tensor(a!) grad_x, Tensor y, Tensor grad_y, int flags, "
          "int dim) -> ()");
  ops.def("normalize_out(Tensor(a!) out, Tensor(b!) mean, Tensor(c!) variance, " GK_NORM_INPUTS
          ") -> ()");
  ops.def("normalize_by_out(Tensor(a!) out, " GK_NORM_INPUTS ", Tensor running_mean, "
          "Tensor running_var) -> ()");
  ops.def("normalize_backward_out(Tensor(a!) grad_x, Tensor(b!) grad_weight, Tensor(c!) grad_bias, "
          GK_NORM_INPUTS ", Tensor? mean, Tensor? variance, Tensor grad_out) -> ()");
  ops.def("index_select_out(Tensor(a!) out, Tensor input, int dim, Tensor index) -> ()");
  ops.def("index_copy_out(Tensor(a!) out, Tensor? input, int dim, Tensor index, "
          "Tensor source) -> ()");
}
// clang-format on

GK_KERNELS(ops) {
  ops.impl("elementwise_table", TORCH_BOX(&elementwise_table));
  ops.impl("elementwise_out", TORCH_BOX(&elementwise));
  ops.impl("reduce_out", TORCH_BOX(&reduce));
  ops.impl("scan_out", TORCH_BOX(&scan));
  ops.impl("scan_with_indices_out", TORCH_BOX(&scan_with_indices));
  ops.impl("softmax_out", TORCH_BOX(&softmax));
  ops.impl("softmax_backward_out", TORCH_BOX(&softmax_backward));
  ops.impl("normalize_out", TORCH_BOX(&normalize));
  ops.impl("normalize_by_out", TORCH_BOX(&normalize_by));
  ops.impl("normalize_backward_out", TORCH_BOX(&normalize_backward));
  ops.impl("index_select_out", TORCH_BOX(&index_select));
  ops.impl("index_copy_out", TORCH_BOX(&index_copy));
}

}  // namespace gk::binding
