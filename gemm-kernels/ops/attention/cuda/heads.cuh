// Single elements of a head, which is a matrix of one row.
#pragma once

#include "device/convert.cuh"
#include "ops/attention/problem.h"

namespace gk::cuda {

GK_DEVICE float element(const Matrix& head, int64_t col) {
  return load_float(head.data, head.type, col * head.col_stride);
}

GK_DEVICE float element_or(const Matrix& numbers, int64_t col, float if_absent) {
  return numbers.present() ? element(numbers, col) : if_absent;
}

GK_DEVICE void set_element(const Matrix& head, int64_t col, float value) {
  if (col < head.cols) store_float(head.data, head.type, col * head.col_stride, value);
}

}  // namespace gk::cuda
