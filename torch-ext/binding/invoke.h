// Makes a call of the C ABI with torch's stream and memory, and the process' settings.
#pragma once

#include <dlfcn.h>

#include <atomic>
#include <exception>

#include "input.h"

namespace gk::binding {

// An op's small choices, in one integer because each argument costs host time. _base/modes.py
// packs it, and keeps the lowest byte for the type of the result.
struct Mode {
  int64_t bits;

  int32_t function() const { return bits >> 8 & 0xff; }  // such as a gk_activation
  bool batch_invariant() const { return bits >> 16 & 1; }
  bool plan_only() const { return bits >> 17 & 1; }  // run nothing, and fill `last_plans`
  bool has(int own_switch) const { return bits >> (18 + own_switch) & 1; }
};

struct Settings {
  std::atomic<int64_t> max_sms{0};
  std::atomic<bool> dependent_launch{true};
  std::atomic<const char*> forced_plan{nullptr};
};

inline Settings settings;

struct Plans {
  const char* chosen = "";
  const char* candidates = "";
};

inline thread_local Plans last_plans;

// The function is looked up late, so that a CUDA build also loads beside a torch without CUDA.
inline void* current_stream(int32_t device) {
  using GetStream = AOTITorchError (*)(int32_t, void**);
  static const auto get_stream = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    return reinterpret_cast<GetStream>(
        dlsym(library ? library : RTLD_DEFAULT, "aoti_torch_get_current_cuda_stream"));
  }();
  if (get_stream == nullptr) raise("NotImplementedError", "this torch has no CUDA streams");
  void* stream;
  TORCH_ERROR_CODE_CHECK(get_stream(device, &stream));
  return stream;
}

// Torch's allocator orders reuse by stream, so the memory may be freed once the work is queued.
struct Workspace {
  const View& neighbour;
  MaybeTensor memory;
  std::exception_ptr failure;

  static void* get(void* user_data, size_t size) noexcept {
    auto& self = *static_cast<Workspace*>(user_data);
    try {
      self.memory = allocate(Layout(size), GK_UINT8, self.neighbour);
      return self.memory->data_ptr();
    } catch (...) {
      self.failure = std::current_exception();
      return nullptr;
    }
  }
};

// The core writes a type that it does not know as "#" and its code.
inline std::string with_type_named(std::string message) {
  const size_t mark = message.find('#');
  if (mark == std::string::npos) return message;
  size_t digits;
  const int32_t code = std::stoi(message.substr(mark + 1), &digits) - kForeignTypes;
  const std::pair<int32_t, const char*> names[] = {
      {aoti_torch_dtype_complex64(), "complex64"},
      {aoti_torch_dtype_complex128(), "complex128"},
  };
  // Torch's own spelling serves for the rarer ones.
  const char* name = toString(static_cast<torch::headeronly::ScalarType>(code));
  for (const auto& [known, spelling] : names) {
    if (known == code) name = spelling;
  }
  return message.replace(mark, digits + 1, name);
}

[[noreturn]] inline void raise_last_error(gk_status status) {
  if (status == GK_INVALID_TYPE) raise("TypeError", with_type_named(gk_last_error()));
  if (status == GK_INVALID_VALUE) raise("ValueError", gk_last_error());
  raise(status == GK_UNSUPPORTED ? "UnsupportedError" : "RuntimeError", gk_last_error());
}

template <class Args>
using Run = gk_status (*)(const Args*, const gk_options*, void*, size_t, void*);
template <class Args>
using Query = gk_status (*)(const Args*, const gk_options*, size_t*);

// `first` tells the device; the core checks that the other tensors share it.
template <class Args>
void invoke(Run<Args> run, Query<Args> query, Args args, Mode mode, const View& first) {
  args.struct_size = sizeof args;
  Workspace workspace{first, {}, {}};
  gk_options options{};
  options.struct_size = sizeof options;
  options.batch_invariant = mode.batch_invariant();
  options.no_dependent_launch = !settings.dependent_launch;
  options.max_sms = settings.max_sms;
  options.forced_plan = settings.forced_plan;
  options.get_workspace = Workspace::get;
  options.user_data = &workspace;

  gk_status status;
  if (mode.plan_only()) {
    options.plan = &last_plans.chosen;
    options.candidates = &last_plans.candidates;
    size_t size;
    status = query(&args, &options, &size);
  } else {
    void* stream = first->device_type == GK_CUDA ? current_stream(first->device_index) : nullptr;
    status = run(&args, &options, nullptr, 0, stream);
  }
  if (workspace.failure) std::rethrow_exception(workspace.failure);
  if (status != GK_OK) raise_last_error(status);
}

}  // namespace gk::binding
