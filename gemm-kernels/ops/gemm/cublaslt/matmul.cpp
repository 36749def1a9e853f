// cuBLASLt is column-major, so it computes out.T = b @ a.T: its A is our `b`, and its B our `a`.
#include <library_types.h>

#include <array>
#include <map>
#include <memory>
#include <mutex>
#include <tuple>

#include "device/guard.h"
#include "device/layout.h"
#include "ops/gemm/cublaslt/library.h"
#include "ops/gemm/cublaslt/matmul.h"
#include "ops/gemm/problem.h"

namespace gk::cublaslt {
namespace {

constexpr uint64_t kWorkspaceBytes = 32 << 20;  // as NVIDIA recommends for Hopper
constexpr size_t kMaxRemembered = 1 << 14;

template <class Object>
using Owned = std::unique_ptr<Object, Status (*)(Object*)>;

// Of the start of every batch.
uint32_t alignment_of(const Matrix& matrix) {
  const uintptr_t step = matrix.batches > 1 ? matrix.batch_stride * size_of(matrix.type) : 0;
  const uintptr_t address = reinterpret_cast<uintptr_t>(matrix.data) | step | Call::kAlignment;
  return address & -address;
}

// The matrix or its transpose, whichever has contiguous rows. To cuBLASLt those are columns.
struct Stored {
  explicit Stored(const Matrix& logical)
      : is_transposed(!row_pitch(logical)),
        matrix(is_transposed ? cuda::transposed(logical) : logical),
        pitch(*row_pitch(matrix)),
        alignment(alignment_of(matrix)) {}

  Owned<Layout> layout() const {
    const int type = matrix.type == DType::f32   ? CUDA_R_32F
                     : matrix.type == DType::f16 ? CUDA_R_16F
                                                 : CUDA_R_16BF;
    Layout* layout = nullptr;
    check(library().create_layout(&layout, type, matrix.cols, matrix.rows, pitch),
          "describing a matrix");
    Owned<Layout> owned(layout, library().destroy_layout);
    if (matrix.batches == 1) return owned;
    const auto set = [&](LayoutKey key, auto value) {
      check(library().set_layout(layout, key, &value, sizeof value), "describing a batch");
    };
    set(LayoutKey::batch_count, int32_t(matrix.batches));
    set(LayoutKey::batch_stride, matrix.batch_stride);
    return owned;
  }

  bool is_transposed;
  Matrix matrix;
  int64_t pitch;
  uint32_t alignment;
};

// A Matmul in cuBLASLt's order and terms.
struct Request {
  Request(const Matmul& matmul, const Call& call)
      : a(matmul.b),
        b(matmul.a),
        c(matmul.c.present() ? matmul.c : matmul.out),
        d(matmul.out),
        bias(matmul.bias),
        device(call.device),
        max_sms(call.options.max_sms) {}

  // All that the choice of an algorithm depends on.
  using Key = std::array<int64_t, 32>;
  Key key() const {
    Key key = {device, max_sms, bias.present() ? alignment_of(bias) : 0, d.matrix.batches};
    auto next = key.begin() + 4;
    for (const Stored* stored : {&a, &b, &c, &d}) {
      *next++ = static_cast<int64_t>(stored->matrix.type);
      *next++ = stored->matrix.rows;
      *next++ = stored->matrix.cols;
      *next++ = stored->is_transposed;
      *next++ = stored->pitch;
      *next++ = stored->alignment;
      *next++ = stored->matrix.batches > 1 ? stored->matrix.batch_stride : 0;
    }
    return key;
  }

  Owned<Operation> operation() const {
    Operation* created = nullptr;
    check(library().create_operation(&created, kComputeF32, CUDA_R_32F), "describing a product");
    Owned<Operation> operation(created, library().destroy_operation);
    const auto set = [&](OperationKey key, auto value) {
      check(library().set_operation(created, key, &value, sizeof value), "describing a product");
    };
    set(OperationKey::transpose_a, a.is_transposed ? kAsIs : kTransposed);
    set(OperationKey::transpose_b, b.is_transposed ? kTransposed : kAsIs);
    if (max_sms > 0) set(OperationKey::sm_count, max_sms);
    if (bias.present()) {
      set(OperationKey::epilogue, kBiasEpilogue);
      set(OperationKey::bias_pointer, bias.data);
    }
    return operation;
  }

  Owned<Preference> preference() const {
    Preference* created = nullptr;
    check(library().create_preference(&created), "stating preferences");
    Owned<Preference> preference(created, library().destroy_preference);
    const auto set = [&](PreferenceKey key, auto value) {
      check(library().set_preference(created, key, &value, sizeof value), "stating preferences");
    };
    set(PreferenceKey::max_workspace_bytes, kWorkspaceBytes);
    // The other schemes round the parts of a split K to the output's type.
    set(PreferenceKey::reduction_schemes,
        d.matrix.type == DType::f32 ? kReduceAnyhow : kReduceInComputeType);
    set(PreferenceKey::alignment_a, a.alignment);
    set(PreferenceKey::alignment_b, b.alignment);
    set(PreferenceKey::alignment_c, c.alignment);
    set(PreferenceKey::alignment_d, d.alignment);
    return preference;
  }

  Stored a, b, c, d;
  Matrix bias;
  int32_t device, max_sms;
};

std::optional<Algorithm> ask_for_algorithm(const Request& request) {
  Context* const device_context = context(request.device);
  const cuda::DeviceGuard guard(request.device);
  Suggestion best = {};
  int found = 0;
  const Status status =
      library().suggest(device_context, request.operation().get(), request.a.layout().get(),
                        request.b.layout().get(), request.c.layout().get(),
                        request.d.layout().get(), request.preference().get(), 1, &best, &found);
  if (status == kNotSupported) return std::nullopt;
  check(status, "choosing an algorithm");
  if (found == 0 || best.state != kSuccess) return std::nullopt;
  return best.algorithm;
}

std::optional<Algorithm> algorithm_for(const Request& request) {
  static std::mutex mutex;
  static std::map<Request::Key, std::optional<Algorithm>> remembered;
  const Request::Key key = request.key();
  const std::lock_guard lock(mutex);
  if (const auto found = remembered.find(key); found != remembered.end()) return found->second;
  const std::optional<Algorithm> algorithm = ask_for_algorithm(request);
  if (remembered.size() == kMaxRemembered) remembered.clear();
  return remembered[key] = algorithm;
}

}  // namespace

std::optional<int64_t> row_pitch(const Matrix& matrix) {
  const int64_t pitch = matrix.rows == 1 ? matrix.cols : matrix.row_stride;
  const bool contiguous = matrix.col_stride == 1 || matrix.cols == 1;
  if (!contiguous || pitch < matrix.cols || pitch > INT32_MAX) return std::nullopt;
  return pitch;
}

bool run(const Matmul& matmul, Call& call) {
  const Request request(matmul, call);
  const std::optional<Algorithm> algorithm = algorithm_for(request);
  if (!algorithm) return false;
  void* workspace = call.take(kWorkspaceBytes);
  if (call.dry_run) return true;
  const auto& [a, b, c, d] = std::tie(request.a, request.b, request.c, request.d);
  const float beta = matmul.c.present() ? matmul.beta : 0.0f;
  check(library().matmul(context(call.device), request.operation().get(), &matmul.alpha,
                         a.matrix.data, a.layout().get(), b.matrix.data, b.layout().get(), &beta,
                         c.matrix.data, c.layout().get(), d.matrix.data, d.layout().get(),
                         &*algorithm, workspace, kWorkspaceBytes, call.stream),
        "multiplying");
  return true;
}

}  // namespace gk::cublaslt
