// The core's only exception. `abi/` turns it into a status and a message.
#pragma once

#include <stdexcept>
#include <string>

namespace gk {

enum class Fault { invalid_value, invalid_type, unsupported, workspace_too_small, device };

class Error : public std::runtime_error {
 public:
  Error(Fault fault, const std::string& message) : std::runtime_error(message), fault_(fault) {}
  Fault fault() const { return fault_; }

 private:
  Fault fault_;
};

}  // namespace gk
