// What every entry point does around its operation: options, the dry run, the workspace, and
// errors.
#pragma once

#include "abi/sized_struct.h"
#include "abi/view.h"
#include "core/call.h"

namespace gk::api {

// A derived class validates its arguments in its constructor.
class Operation {
 public:
  virtual void solve(Call& call) const = 0;

  size_t workspace_size(const gk_options* options) const;
  void run(const gk_options* options, void* workspace, size_t workspace_size, void* stream) const;

 protected:
  ~Operation() = default;

  Reader reader_;

 private:
  size_t dry_run(const gk_options& options, Call& call) const;
};

// Call it from a catch block. It keeps the message for gk_last_error.
gk_status status_of_current_exception() noexcept;

template <class Derived, class Args>
gk_status query(const Args* args, const gk_options* options, size_t* size) noexcept {
  try {
    if (size == nullptr) bad_value("size is NULL, but it must point to where the answer goes");
    *size = Derived(read_struct("args", args)).workspace_size(options);
    return GK_OK;
  } catch (...) {
    return status_of_current_exception();
  }
}

template <class Derived, class Args>
gk_status run(const Args* args, const gk_options* options, void* workspace, size_t workspace_size,
              void* stream) noexcept {
  try {
    Derived(read_struct("args", args)).run(options, workspace, workspace_size, stream);
    return GK_OK;
  } catch (...) {
    return status_of_current_exception();
  }
}

}  // namespace gk::api

// Defines gk_NAME and gk_NAME_workspace_size. The header gives them C linkage.
#define GK_DEFINE_ENTRY_POINTS(NAME, OPERATION)                                                 \
  gk_status gk_##NAME##_workspace_size(const gk_##NAME##_args* args, const gk_options* options, \
                                       size_t* size) {                                          \
    return gk::api::query<OPERATION>(args, options, size);                                      \
  }                                                                                             \
  gk_status gk_##NAME(const gk_##NAME##_args* args, const gk_options* options, void* workspace, \
                      size_t workspace_size, void* stream) {                                    \
    return gk::api::run<OPERATION>(args, options, workspace, workspace_size, stream);           \
  }
