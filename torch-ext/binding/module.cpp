// The extension's entry, and the ops that belong to no family.
#include <mutex>
#include <set>
#include <tuple>

#include "library.h"

namespace gk::binding {
namespace {

// An op, so that a compiled backward pass fails when it runs rather than when it is traced.
Tensor refuse_backward(const Tensor&) {
  raise(
      "NotImplementedError",
      "gemm-kernels has no backward pass for an input that requires grad: only linear, the expert "
      "layers, route, the norms and rope have one, of the first order, and not for quantised data "
      "or scales, or beside a sparse weight; freeze or detach that input");
}

std::tuple<int64_t, bool> current_settings() {
  return {settings.max_sms.load(), settings.dependent_launch.load()};
}

// Each of these returns the earlier value.
int64_t exchange_max_sms(int64_t value) { return settings.max_sms.exchange(value); }

bool exchange_dependent_launch(bool value) { return settings.dependent_launch.exchange(value); }

std::string exchange_forced_plan(const std::string& text) {
  // Texts are kept for good, since another thread may still be reading an earlier one.
  static std::set<std::string> texts;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  const char* earlier =
      settings.forced_plan.exchange(text.empty() ? nullptr : texts.insert(text).first->c_str());
  return earlier ? earlier : "";
}

std::tuple<std::string, std::string> plans() { return {last_plans.chosen, last_plans.candidates}; }

}  // namespace

STABLE_TORCH_LIBRARY_EXPAND(TORCH_EXTENSION_NAME, ops) {
  ops.def("refuse_backward(Tensor gradient) -> Tensor");
  ops.def("current_settings() -> (int, bool)");
  ops.def("exchange_max_sms(int value) -> int");
  ops.def("exchange_dependent_launch(bool value) -> bool");
  ops.def("exchange_forced_plan(str text) -> str");
  ops.def("plans() -> (str, str)");
}

GK_KERNELS(ops) {
  ops.impl("refuse_backward", TORCH_BOX(&refuse_backward));
  ops.impl("current_settings", TORCH_BOX(&current_settings));
  ops.impl("exchange_max_sms", TORCH_BOX(&exchange_max_sms));
  ops.impl("exchange_dependent_launch", TORCH_BOX(&exchange_dependent_launch));
  ops.impl("exchange_forced_plan", TORCH_BOX(&exchange_forced_plan));
  ops.impl("plans", TORCH_BOX(&plans));
}

}  // namespace gk::binding

REGISTER_EXTENSION(TORCH_EXTENSION_NAME)
