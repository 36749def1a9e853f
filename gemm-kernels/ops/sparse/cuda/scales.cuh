// Copies a scale that changes along K into a stage.
#pragma once

#include "core/matrix.h"
#include "device/convert.cuh"
#include "ptx/shared.cuh"

namespace gk::cuda::sparse {

// As fp32, by an asynchronous copy where it has that type.
GK_DEVICE void copy_scale(uint32_t target, const Scales& scales, int64_t offset, bool exists) {
  if (!scales.present() || !exists) {
    ptx::shared_at<float>(target) = 1.0f;
  } else if (scales.type == DType::f32) {
    ptx::copy_word_async(target, static_cast<const float*>(scales.data) + offset);
  } else {
    ptx::shared_at<float>(target) = load_factor(scales.data, scales.type, offset);
  }
}

}  // namespace gk::cuda::sparse
