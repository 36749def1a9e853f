// NVIDIA's libraries are the stand-ins of tests/tensor/libraries/, which leave the address of
// their look-up in the environment.
#include <cstdlib>

#include "core/error.h"
#include "device/guard.h"
#include "device/shared_library.h"

namespace gk::cuda {

SharedLibrary::SharedLibrary(const char* name, std::string, const char*) : name_(name) {}

void* SharedLibrary::address_of(const std::string& function) const {
  const char* look_up = std::getenv("GEMM_KERNELS_STAND_INS");
  void* address =
      look_up ? reinterpret_cast<void* (*)(const char*)>(std::stoull(look_up))(function.c_str())
              : nullptr;
  if (!address) throw Error(Fault::unsupported, "there is no stand-in for " + function);
  return address;
}

bool is_capturing(void*) { return std::getenv("GEMM_KERNELS_AS_IF_CAPTURING") != nullptr; }

RelaxedCapture::RelaxedCapture() = default;
RelaxedCapture::~RelaxedCapture() = default;
DeviceGuard::DeviceGuard(int) {}
DeviceGuard::~DeviceGuard() = default;

}  // namespace gk::cuda
