// The instructions in which a warp moves or multiplies matrices.
#pragma once

#include <optional>

#include "core/common.h"
#include "machine.h"

namespace gk::emulator {

uint4 load_fragments(uint32_t address, bool transposed);
void store_fragments(uint32_t address, uint4 words, int count, bool transposed);
uint32_t transpose_fragment(uint32_t pair);
void multiply_fragments(float* d, DType a_type, uint4 a, DType b_type, uint2 b);

struct Metadata {
  uint32_t bits;
  int selector;
};

// A thread's part in a wgmma. It reads shared memory, and writes `d`, only when it is waited for.
struct Product {
  void* d;  // floats, or int32 for int8
  int width;
  DType a_type, b_type;
  bool transposes_a, transposes_b, accumulates;
  uint64_t a, b;  // descriptors; `a` is 0 where registers hold that operand
  uint4 a_words = {};
  std::optional<Metadata> metadata = {};  // of wgmma.sp
};

void start_product(Product product);
void commit_products();
void finish_products(int groups_left);

float value_of(DType type, uint32_t bits);
uint32_t bits_of_16(DType type, float value);

}  // namespace gk::emulator
