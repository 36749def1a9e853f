// Plain C++, since the entry points hold one around each real run.
#pragma once

namespace gk::cuda {

class DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  int previous_, device_;
};

}  // namespace gk::cuda
