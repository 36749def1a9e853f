#include "abi/entry.h"

#include <climits>
#include <new>
#include <optional>

#include "device/guard.h"

namespace gk::api {
namespace {

// A fixed buffer, so that reporting a lack of memory needs none.
thread_local char last_error[1024];
thread_local std::string last_plan, last_candidates;

bool is_on_gpu(const Reader& reader) {
  if (reader.device_type() == GK_CPU) return false;
#ifdef CUDA_KERNEL
  return true;
#else
  throw Error(Fault::unsupported,
              text(reader.first_name(), " is on cuda:", reader.device_index(),
                   ", but this build of gemm-kernels is CPU-only; use a CUDA build, which is made "
                   "wherever nvcc is found, or move the tensors to the CPU"));
#endif
}

gk_options read_options(const gk_options* given) {
  const gk_options options = given ? read_struct("options", given) : gk_options{};
  if (options.max_sms < 0) {
    bad_value("max_sms is ", options.max_sms, ", but must be positive, or 0 for all");
  }
  return options;
}

gk_status status_of(Fault fault) {
  switch (fault) {
    case Fault::invalid_value:
      return GK_INVALID_VALUE;
    case Fault::invalid_type:
      return GK_INVALID_TYPE;
    case Fault::unsupported:
      return GK_UNSUPPORTED;
    case Fault::workspace_too_small:
      return GK_WORKSPACE_TOO_SMALL;
    default:
      return GK_DEVICE_ERROR;
  }
}

gk_status fail(gk_status status, const char* message) {
  snprintf(last_error, sizeof last_error, "%s", message);
  return status;
}

}  // namespace

size_t Operation::dry_run(const gk_options& options, Call& call) const {
  call.on_gpu = is_on_gpu(reader_);
  call.device = reader_.device_index();
  call.options.batch_invariant = options.batch_invariant != 0;
  call.options.dependent_launch = options.no_dependent_launch == 0;
  call.options.max_sms = smaller<int64_t>(options.max_sms, INT_MAX);
  call.options.forced_plan = options.forced_plan;
  call.workspace = Call::kAlignment;  // never read; not 0, so that no scratch pointer looks absent

  // Built apart from the last texts, into which `forced_plan` may point.
  std::string plan, candidates;
  if (options.plan) call.report = &plan;
  if (options.candidates) call.candidates = &candidates;
  solve(call);
  call.report = call.candidates = nullptr;
  // The slack lets the workspace start at any address.
  const size_t size = call.workspace_used == 0 ? 0 : call.workspace_used + Call::kAlignment - 1;

  if (options.plan || options.candidates) {
    thread_local std::string forced;
    if (options.forced_plan) call.options.forced_plan = (forced = options.forced_plan).c_str();
    if (options.plan) *options.plan = (last_plan = plan).c_str();
    if (options.candidates) *options.candidates = (last_candidates = candidates).c_str();
  }
  return size;
}

size_t Operation::workspace_size(const gk_options* options) const {
  Call call;
  return dry_run(read_options(options), call);
}

void Operation::run(const gk_options* given, void* workspace, size_t workspace_size,
                    void* stream) const {
  const gk_options options = read_options(given);
  if (workspace == nullptr && workspace_size != 0) {
    bad_value("workspace is NULL, but workspace_size is ", workspace_size, "; pass 0 with NULL");
  }
  Call call;
  call.stream = stream;
  const size_t needed = dry_run(options, call);
  if (workspace_size < needed) {
    workspace = options.get_workspace ? options.get_workspace(options.user_data, needed) : nullptr;
    if (workspace == nullptr) {
      throw Error(Fault::workspace_too_small,
                  text("workspace has ", workspace_size, " bytes, but this call needs ", needed));
    }
  }

  call.dry_run = false;
  call.workspace = round_up<uintptr_t>(reinterpret_cast<uintptr_t>(workspace), Call::kAlignment);
  call.workspace_used = 0;
#ifdef CUDA_KERNEL
  std::optional<cuda::DeviceGuard> guard;
  if (call.on_gpu) guard.emplace(call.device);
#endif
  solve(call);
}

gk_status status_of_current_exception() noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return fail(status_of(error.fault()), error.what());
  } catch (const std::bad_alloc&) {
    return fail(GK_DEVICE_ERROR, "the host is out of memory");
  } catch (const std::exception& error) {
    return fail(GK_DEVICE_ERROR, error.what());
  } catch (...) {
    return fail(GK_DEVICE_ERROR, "an exception of unknown type was thrown");
  }
}

}  // namespace gk::api

int32_t gk_abi_version(void) { return GK_ABI_VERSION; }

const char* gk_last_error(void) { return gk::api::last_error; }
