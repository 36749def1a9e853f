// The tensors of state-space layers, which have up to four axes.
#pragma once

#include <array>

#include "core/common.h"

namespace gk::mamba {

using Extent = std::array<int64_t, 4>;

// An axis that the caller's tensor lacks has stride 0. An empty tensor counts as absent.
struct Array {
  void* data = nullptr;
  DType type = DType::none;
  bool in_chunks = false;  // the last axis consists of aligned runs of eight neighbours
  int64_t strides[4] = {};

  GK_HOST_DEVICE bool present() const { return type != DType::none; }
  GK_HOST_DEVICE int64_t offset(int64_t i, int64_t j, int64_t k = 0, int64_t l = 0) const {
    return i * strides[0] + j * strides[1] + k * strides[2] + l * strides[3];
  }
  GK_HOST_DEVICE int64_t index_at(int64_t i, int64_t j = 0) const {
    return type == DType::i64 ? static_cast<const int64_t*>(data)[offset(i, j)]
                              : static_cast<const int32_t*>(data)[offset(i, j)];
  }

  // What `in_chunks` says, of any axis that has `size` elements.
  bool has_chunks_along(int axis, int64_t size) const {
    bool holds = present() && size % 8 == 0 && reinterpret_cast<uintptr_t>(data) % 16 == 0;
    for (int i = 0; i < 4; ++i) {
      holds &= i == axis ? strides[i] == 1 : strides[i] * size_of(type) % 16 == 0;
    }
    return holds;
  }
};

// Whether a packed sequence other than the row's first starts at this token.
GK_HOST_DEVICE bool starts_sequence(const Array& seq_idx, int64_t batch, int64_t token) {
  return seq_idx.present() && token > 0 &&
         seq_idx.index_at(batch, token) != seq_idx.index_at(batch, token - 1);
}

// Where the rows of a batch keep their states.
struct Slots {
  Array indices;
  int64_t count = 0;

  // -1 for padding.
  GK_HOST_DEVICE int64_t of(int64_t batch) const {
    const int64_t slot = indices.present() ? indices.index_at(batch) : batch;
    return slot >= 0 && slot < count ? slot : -1;
  }
};

}  // namespace gk::mamba
