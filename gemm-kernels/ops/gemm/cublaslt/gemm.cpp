// Fits any layout and epilogue to what cuBLASLt takes.
#include <algorithm>

#include "core/error.h"
#include "device/copy.h"
#include "device/layout.h"
#include "ops/gemm/cublaslt/gemm.h"
#include "ops/gemm/cublaslt/matmul.h"
#include "ops/gemm/cuda/epilogue.h"

namespace gk::cublaslt {
namespace {

constexpr int64_t kMaxSize = INT32_MAX - 15;  // a packed copy's pitch has to fit 32 bits too

using cuda::transposed;

// Activations stay out: cuBLASLt has no exact GELU and no SiLU, and promises no NaN from its ReLU.
std::optional<Matmul> as_one_matmul(const GemmProblem& problem) {
  Matmul m = {problem.a.values, problem.b.values, problem.out, problem.c,
              problem.bias,     problem.alpha,    problem.beta};
  const DType type = m.out.type;
  if (problem.activation != Activation::none) return std::nullopt;
  if (type != m.a.type && type != DType::f32) return std::nullopt;
  if (m.bias.present() && (m.bias.type != type || !row_pitch(m.bias))) return std::nullopt;
  if (!row_pitch(m.out) && !m.bias.present()) {
    m = {m.b, m.a, transposed(m.out), transposed(m.c), {}, m.alpha, m.beta};
  }
  if (m.c.present() && (m.c.type != type || !row_pitch(m.c))) return std::nullopt;
  return row_pitch(m.out) ? std::optional(m) : std::nullopt;
}

Matrix addressable(const Matrix& operand, Call& call) {
  if (row_pitch(operand) || row_pitch(transposed(operand))) return operand;
  return cuda::packed_copy(operand, call);
}

// Does nothing unless cuBLASLt has an algorithm, which a rehearsal finds out before any copy.
bool try_run(const Matmul& matmul, Call& call) {
  const auto attempt = [&](Call& on) {
    Matmul fitted = matmul;
    fitted.a = addressable(matmul.a, on);
    fitted.b = addressable(matmul.b, on);
    if (matmul.bias.present() && !cuda::has_aligned_rows(matmul.bias, kBiasAlignment)) {
      fitted.bias = cuda::packed_copy(matmul.bias, on);
    }
    return run(fitted, on);
  };
  Call rehearsal = call;
  rehearsal.dry_run = true;
  return attempt(rehearsal) && attempt(call);
}

void run_in_two_passes(const GemmProblem& problem, Call& call) {
  Matmul plain;
  plain.a = problem.a.values;
  plain.b = problem.b.values;
  const Matrix& out = problem.out;
  plain.out = cuda::take_matrix(DType::f32, out.batches, out.rows, out.cols, call);
  if (!try_run(plain, call)) {
    plain.a = cuda::packed_copy(plain.a, call);
    plain.b = cuda::packed_copy(plain.b, call);
    if (!run(plain, call)) {
      throw Error(Fault::unsupported, "cuBLASLt has no algorithm for this product; split the call");
    }
  }
  cuda::apply_epilogue(problem, plain.out, call);
}

}  // namespace

bool fuses_epilogue(const GemmProblem& problem) { return as_one_matmul(problem).has_value(); }

void gemm(const GemmProblem& problem, Call& call) {
  if (std::max({problem.out.batches, problem.out.rows, problem.out.cols, problem.a.values.cols}) >
      kMaxSize) {
    throw Error(Fault::unsupported,
                "cuBLASLt takes sizes up to " + std::to_string(kMaxSize) + "; split the call");
  }
  const std::optional<Matmul> matmul = as_one_matmul(problem);
  if (!matmul || !try_run(*matmul, call)) run_in_two_passes(problem, call);
  for (std::string* lines : {call.report, call.candidates}) {
    if (lines) lines->append(kPlanName).push_back('\n');
  }
}

}  // namespace gk::cublaslt
