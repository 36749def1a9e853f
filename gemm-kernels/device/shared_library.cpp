#include "device/shared_library.h"

#include <cuda_runtime.h>
#include <dlfcn.h>

#include "core/error.h"

namespace gk::cuda {
namespace {

int exchange_capture_mode(int mode) {
  auto exchanged = cudaStreamCaptureMode(mode);
  cudaThreadExchangeStreamCaptureMode(&exchanged);
  return exchanged;
}

}  // namespace

SharedLibrary::SharedLibrary(const char* name, std::string soname, const char* users)
    : name_(name),
      users_(users),
      soname_(std::move(soname)),
      handle_(dlopen(soname_.c_str(), RTLD_LAZY | RTLD_LOCAL)) {
  if (!handle_) throw_missing();
}

void* SharedLibrary::address_of(const std::string& function) const {
  void* address = dlsym(handle_, function.c_str());
  if (!address) throw_missing();
  return address;
}

void SharedLibrary::throw_missing() const {
  const char* reason = dlerror();
  throw Error(Fault::unsupported, std::string(users_) + " need " + name_ + " (" +
                                      (reason ? reason : "it did not load") +
                                      "); install it, and put " + soname_ + " on the library path");
}

bool is_capturing(void* stream) {
  cudaStreamCaptureStatus status;
  if (cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status) == cudaSuccess)
    return status != cudaStreamCaptureStatusNone;
  cudaGetLastError();  // or the caller's next launch would report it
  return true;
}

RelaxedCapture::RelaxedCapture() : previous_(exchange_capture_mode(cudaStreamCaptureModeRelaxed)) {}

RelaxedCapture::~RelaxedCapture() { exchange_capture_mode(previous_); }

}  // namespace gk::cuda
