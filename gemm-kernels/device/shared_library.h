// One of NVIDIA's libraries, opened at run time so that only the calls that need it depend on it.
#pragma once

#include <string>

namespace gk::cuda {

// Never closed. If it or a function is missing, the error says that `users` need `name`.
class SharedLibrary {
 public:
  // By its soname, which also finds the copy that torch has loaded.
  SharedLibrary(const char* name, std::string soname, const char* users);

  void* address_of(const std::string& function) const;

 private:
  [[noreturn]] void throw_missing() const;

  const char *name_, *users_;
  std::string soname_;
  void* handle_;
};

// Also where CUDA cannot tell, as for the default stream while another is captured.
bool is_capturing(void* stream);

// While it lives, this thread may allocate for a library's handle although a graph is captured.
class RelaxedCapture {
 public:
  RelaxedCapture();
  ~RelaxedCapture();
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  int previous_;
};

}  // namespace gk::cuda
