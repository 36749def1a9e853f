// Lets cost_model.py list the candidates of products and estimate their times.
#include <string>
#include <utility>
#include <vector>

#include "ops/gemm/plan/cost.h"

using namespace gk;

namespace {

const DeviceFacts device;
std::vector<std::pair<plan::Plan, plan::Request>> plans;
std::string text;

}  // namespace

extern "C" {

int sms() { return device.sms; }

void clear() { plans.clear(); }

// Appends the product's candidates, and returns a line for each.
const char* add(int m, int n, int k, int groups, int gated) {
  plan::Request request;
  request.m = m, request.n = n, request.k = k;
  request.groups = groups, request.gated = gated;
  request.expected_rows = groups ? ceil_div(m, groups) : 0;
  text.clear();
  for (const plan::Plan& plan : plan::candidates(request, device)) {
    plans.emplace_back(plan, request);
    text += plan::describe(plan) + "\n";
  }
  return text.c_str();
}

void estimate(double* out) {
  for (const auto& [plan, request] : plans)
    *out++ = plan::estimate_microseconds(plan, request, device);
}
}
