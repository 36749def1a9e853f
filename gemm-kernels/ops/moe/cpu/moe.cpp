// Slots are sorted by expert, and each expert takes its slots a chunk at a time.
#include <algorithm>

#include "core/activation.h"
#include "core/rows.h"
#include "ops/gemm/problem.h"
#include "ops/moe/problem.h"
#include "ops/quantize/problem.h"

namespace gk::cpu {
namespace {

constexpr int64_t kChunkRows = 256;

Matrix take_matrix(Call& call, DType type, int64_t rows, int64_t cols) {
  return {call.take(rows * cols * size_of(type)), type, 1, rows, cols, 0, cols, 1};
}

// Room for the input of a product with `weights`: quantised like them along K, or else plain.
Operand take_input_for(Call& call, const Operand& weights, int64_t rows, DType plain_type) {
  const bool quantized = is_quantized(weights.values.type);
  const DType type = quantized ? weights.values.type : plain_type;
  Operand input{take_matrix(call, type, rows, weights.values.cols), {}};
  if (quantized) {
    const int shift = weights.scales.col_shift;
    const int64_t blocks = ceil_div(weights.values.cols, int64_t{1} << shift);
    input.scales = {call.take(rows * blocks * sizeof(float)), DType::f32, 0, shift, 0, blocks, 1};
  }
  return input;
}

void* advanced(void* data, DType type, int64_t elements) {
  if (elements == 0) return data;
  return static_cast<char*>(data) + (elements * size_of(type) >> packing_shift(type));
}

Matrix batch_of(Matrix matrix, int64_t batch) {
  matrix.data = advanced(matrix.data, matrix.type, batch * matrix.batch_stride);
  matrix.batches = 1;
  return matrix;
}

Scales batch_of(Scales scales, int64_t batch) {
  scales.data = advanced(scales.data, scales.type, batch * scales.batch_stride);
  return scales;
}

Matrix rows_of(Matrix matrix, int64_t first, int64_t count) {
  matrix.data = advanced(matrix.data, matrix.type, first * matrix.row_stride);
  matrix.rows = count;
  return matrix;
}

class Layer {
 public:
  Layer(const MoeProblem& problem, Call& call)
      : problem_(problem),
        call_(call),
        top_k_(problem.ids.cols),
        slots_(problem.x.rows * top_k_),
        sorted_(static_cast<int64_t*>(call.take(slots_ * sizeof(int64_t)))),
        places_(static_cast<int64_t*>(call.take(slots_ * sizeof(int64_t)))),
        results_(take_matrix(call, expert_output_type(problem.x.type), slots_, problem.x.cols)) {
    const int64_t rows = smaller(slots_, kChunkRows), inner = problem.down.values.cols;
    tokens_ = take_matrix(call, DType::f32, rows, problem.x.cols);
    gate_ = take_matrix(call, DType::f32, rows, inner);
    up_ = problem.ungated ? gate_ : take_matrix(call, DType::f32, rows, inner);
    const bool has_halves = problem.gate.values.present();
    if (!has_halves && !problem.ungated) both_ = take_matrix(call, DType::f32, rows, 2 * inner);
    const Operand& first = has_halves ? problem.gate : problem.gate_up;
    first_input_ = take_input_for(call, first, rows, problem.x.type);
    second_input_ = take_input_for(call, problem.down, rows, problem.x.type);
    if (second_input_.values.type == DType::f16)
      wide_inner_ = take_matrix(call, DType::f32, rows, inner);
  }

  void run() {
    int64_t used = 0;
    for (int64_t slot = 0; slot < slots_; ++slot) {
      if (has_expert(slot)) sorted_[used++] = slot;
    }
    std::sort(sorted_, sorted_ + used,
              [this](int64_t a, int64_t b) { return expert_of(a) < expert_of(b); });
    for (int64_t place = 0; place < used; ++place) places_[sorted_[place]] = place;

    for (int64_t first = 0, end = 0; first < used; first = end) {
      const int64_t expert = expert_of(sorted_[first]), limit = smaller(used, first + kChunkRows);
      while (end < limit && expert_of(sorted_[end]) == expert) ++end;
      run_expert(expert, first, end - first);
    }
    for_each_run(0, 0, problem_.out.rows, 0, problem_.out.cols,
                 [this](const Run& run) { combine(run); });
  }

 private:
  int64_t expert_of(int64_t slot) const {
    return load_index(problem_.ids, slot / top_k_, slot % top_k_);
  }

  bool has_expert(int64_t slot) const {
    return expert_of(slot) >= 0 && expert_of(slot) < problem_.down.values.batches;
  }

  // Quantises fp32 rows into `room`, or rounds them if it holds plain floats.
  Operand narrow(const Matrix& rows, Operand room) {
    room.values.rows = rows.rows;
    if (room.scales.present()) {
      quantize({rows, room}, call_);
    } else {
      dequantize({{rows, {}}, room.values}, call_);
    }
    return room;
  }

  void project(const Operand& input, const Operand& weights, const Matrix& bias, int64_t expert,
               const Matrix& out, const Packing& packing = {}) {
    GemmProblem product;
    product.a = input;
    product.b = {batch_of(weights.values, expert), batch_of(weights.scales, expert)};
    product.b_packing = {batch_of(packing.zero_points, expert), batch_of(packing.order, expert),
                         batch_of(packing.global_scales, expert), packing.in_fp8};
    product.bias = batch_of(bias, expert);
    product.out = out;
    gemm(product, call_);
  }

  void run_expert(int64_t expert, int64_t first, int64_t count) {
    const MoeProblem& p = problem_;
    for (int64_t row = 0; row < count; ++row) {
      load(p.x, {0, sorted_[first + row] / top_k_, 0, p.x.cols},
           static_cast<float*>(tokens_.data) + row * p.x.cols);
    }
    const Operand input = narrow(rows_of(tokens_, 0, count), first_input_);
    const Matrix gate = rows_of(gate_, 0, count), up = rows_of(up_, 0, count);
    if (p.ungated) {
      project(input, p.gate_up, p.gate_up_bias, expert, gate, p.gate_up_packing);
    } else if (both_.present()) {
      project(input, p.gate_up, p.gate_up_bias, expert, rows_of(both_, 0, count),
              p.gate_up_packing);
      copy_half(0, gate);
      copy_half(1, up);
    } else {
      project(input, p.gate, p.gate_bias, expert, gate);
      project(input, p.up, p.up_bias, expert, up);
    }
    const Matrix results = rows_of(results_, first, count);
    if (second_input_.values.type == DType::f16)
      return project_within_fp16(gate, up, expert, results);
    project(activate(gate, up, second_input_), p.down, p.down_bias, expert, results,
            p.down_packing);
  }

  // Each row of gated values is scaled into fp16's range, and its fp32 result is scaled back.
  void project_within_fp16(const Matrix& gate, const Matrix& up, int64_t expert,
                           const Matrix& results) {
    const MoeProblem& p = problem_;
    const Matrix inner = activate(gate, up, {wide_inner_, {}}).values;
    float scales[kChunkRows];
    for (int64_t row = 0; row < inner.rows; ++row) {
      float* values = static_cast<float*>(inner.data) + row * inner.cols;
      uint32_t amax = 0;
      for (int64_t i = 0; i < inner.cols; ++i) amax = larger(amax, magnitude_bits(values[i]));
      scales[row] = fp16_scale_for(amax);
      for (int64_t i = 0; i < inner.cols; ++i) values[i] /= scales[row];
    }
    project(narrow(inner, second_input_), p.down, {}, expert, results, p.down_packing);
    for_each_run(0, 0, results.rows, 0, results.cols, [&](const Run& run) {
      float values[kLongestRun], bias[kLongestRun] = {};
      load(results, run, values);
      if (p.down_bias.present()) load(p.down_bias, {expert, 0, run.col, run.count}, bias);
      for (int64_t i = 0; i < run.count; ++i) values[i] = values[i] * scales[run.row] + bias[i];
      store(results, run, values);
    });
  }

  void copy_half(int which, const Matrix& out) {
    Matrix half = both_;
    half.data = advanced(half.data, half.type, problem_.interleaved ? which : which * out.cols);
    half.col_stride = problem_.interleaved ? 2 : 1;
    dequantize({{half, {}}, out}, call_);
  }

  // The gated values, in `room`. `gate` is overwritten.
  Operand activate(const Matrix& gate, const Matrix& up, const Operand& room) {
    if (problem_.custom_gate && gate.cols > 0) {
      const Operand out = {rows_of(room.values, 0, gate.rows), room.scales};
      problem_.custom_gate->apply(gate, up, out, call_.stream);
      return out;
    }
    auto* gates = static_cast<float*>(gate.data);
    const auto* ups = static_cast<const float*>(up.data);
    for (int64_t i = 0; i < gate.rows * gate.cols; ++i) {
      gates[i] = gated(problem_.gating, gates[i], ups[i]);
    }
    return narrow(gate, room);
  }

  void combine(const Run& run) const {
    float sums[kLongestRun] = {}, values[kLongestRun];
    for (int64_t choice = 0; choice < top_k_; ++choice) {
      const int64_t slot = run.row * top_k_ + choice;
      if (!has_expert(slot)) continue;
      float weight;
      load(problem_.weights, {0, run.row, choice, 1}, &weight);
      load(results_, {0, places_[slot], run.col, run.count}, values);
      for (int64_t i = 0; i < run.count; ++i) sums[i] += weight * values[i];
    }
    store(problem_.out, run, sums);
  }

  const MoeProblem& problem_;
  Call& call_;
  int64_t top_k_, slots_;
  int64_t* sorted_;  // the slots that name an expert
  int64_t* places_;  // where each of those is in `sorted_`, and so in `results_`
  Matrix results_, tokens_, gate_, up_;
  Matrix both_;        // gate and up together, for weights that have no halves
  Matrix wide_inner_;  // the gated values on their way to fp16
  Operand first_input_, second_input_;
};

}  // namespace

void moe(const MoeProblem& problem, Call& call) {
  if (call.report) *call.report += "cpu\n";
  if (call.candidates) *call.candidates += "cpu\n";
  Layer layer(problem, call);
  if (!call.dry_run) layer.run();
}

}  // namespace gk::cpu
