// Lets cost_model.py list the candidates of products and estimate their times.
#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "ops/gemm/plan/cost.h"

using namespace gk;

namespace {

const DeviceFacts device;
std::vector<std::pair<std::vector<plan::Plan>, plan::Request>> products;
std::string text;

}  // namespace

extern "C" {

int sms() { return device.sms; }

void clear() { products.clear(); }

// Appends the product's candidates, and returns a line for each.
const char* add(int m, int n, int k, int groups, int gated) {
  plan::Request request;
  request.m = m, request.n = n, request.k = k;
  request.groups = groups, request.gated = gated;
  request.has_plain_result = !gated;
  request.expected_rows = groups ? ceil_div(m, groups) : 0;
  text.clear();
  products.emplace_back(plan::candidates(request, device), request);
  for (const plan::Plan& plan : products.back().first) text += plan::describe(plan) + "\n";
  return text.c_str();
}

void estimate(double* out) {
  for (const auto& [plans, request] : products)
    out = std::ranges::copy(plan::estimate_microseconds(plans, request, device), out).out;
}
}
