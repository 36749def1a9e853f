// The selectors and the invalid metadata are the PTX manual's. Who holds which metadata and sums,
// and how far a descriptor reaches, are as CUTLASS's traits of these instructions have them.
#include "sparse_products.h"

#include <cstring>
#include <type_traits>

#include "copies.h"

namespace gk::emulator {
namespace {

using Lanes = std::array<Product, 32>;

constexpr int kMostWidth = 256, kDenseBytes = 64, kKeptBytes = 32;

// A row's first `bytes`, where K is the fast axis.
template <class Value>
void read_row(uint64_t descriptor, DType type, int row, int bytes, Value* values, int stride) {
  if (descriptor >> 62 != 1) fault("only the 128-byte swizzle is emulated");
  const uint32_t start = (descriptor & 0x3fff) << 4, next_eight = (descriptor >> 32 & 0x3fff) << 4;
  if (start % 128 + bytes > 128) fault("an operand of wgmma.sp leaves its swizzled row");
  for (int byte = 0; byte < bytes; byte += 16) {
    const char* piece =
        shared_bytes_at(swizzled(start + row / 8 * next_eight + row % 8 * 128 + byte), 16, 16);
    for (int i = 0; i < 16; i += size_of(type), values += stride) {
      uint16_t code = 0;
      memcpy(&code, piece + i, size_of(type));
      *values = type == DType::i8 ? Value(int8_t(code)) : Value(value_of(type, code));
    }
  }
}

// Deals the lanes' metadata out, four bits to each row's group of four columns.
void read_metadata(const Lanes& lanes, int (&groups)[16][16]) {
  const bool has_bytes = size_of(lanes[0].a_type) == 1;
  const int selector = lanes[0].metadata->selector;
  if (selector != 0 && (has_bytes || selector != 1)) fault("wgmma.sp has no such selector");
  for (int lane = 0; lane < 32; ++lane) {
    const int low_bit = lane & 1, high_bit = lane >> 1 & 1, quad = lane >> 2;
    if (!has_bytes && high_bit != selector) continue;
    for (int first = 0; first < 32; first += 4) {
      const int row = quad + 8 * (has_bytes ? low_bit : first / 16);
      const int col = has_bytes ? 32 * high_bit + first : 16 * low_bit + first % 16;
      groups[row][col / 4] = lanes[lane].metadata->bits >> first & 15;
    }
  }
}

template <class Sum>
void multiply(const Lanes& lanes) {
  const Product& first = lanes[0];
  const int kept = kKeptBytes / size_of(first.a_type), warp = thread_number() / 32 % 4;
  static Sum b[kDenseBytes][kMostWidth];
  for (int col = 0; col < first.width; ++col)
    read_row(first.b, first.b_type, col, kDenseBytes, &b[0][col], kMostWidth);
  int groups[16][16];
  read_metadata(lanes, groups);

  for (int row = 0; row < 16; ++row) {
    Sum a[kKeptBytes], sums[kMostWidth] = {};
    read_row(first.a, first.a_type, 16 * warp + row, kKeptBytes, a, 1);
    for (int i = 0; i < kept; ++i) {
      const int group = groups[row][i / 2];
      if (group % 4 == group / 4) fault("the metadata of wgmma.sp names a place twice");
      const Sum* chosen = b[i / 2 * 4 + (i % 2 ? group / 4 : group % 4)];
      for (int col = 0; col < first.width; ++col) sums[col] += a[i] * chosen[col];
    }
    for (int col = 0; col < first.width; ++col) {
      const Product& owner = lanes[row % 8 * 4 + col % 8 / 2];
      Sum& sum = static_cast<Sum*>(owner.d)[col / 8 * 4 + row / 8 * 2 + col % 2];
      using Wrapping = std::conditional_t<std::is_integral_v<Sum>, uint32_t, float>;
      sum = first.accumulates ? Wrapping(sum) + Wrapping(sums[col]) : Wrapping(sums[col]);
    }
  }
}

}  // namespace

void carry_out_sparse(const Lanes& lanes) {
  lanes[0].a_type == DType::i8 ? multiply<int32_t>(lanes) : multiply<float>(lanes);
}

}  // namespace gk::emulator
