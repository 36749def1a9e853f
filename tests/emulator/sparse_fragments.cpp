#include "sparse_fragments.h"

#include <array>
#include <bit>

#include "fragments.h"

namespace gk::emulator {
namespace {

const SparseFragments& of_lane(void* const* lanes, int lane) {
  if (lanes[lane] == nullptr) fault("mma.sp lacks one of its lanes");
  return *static_cast<const SparseFragments*>(lanes[lane]);
}

// The four bits of a row's group of four columns.
int metadata_of(void* const* lanes, int row, int group) {
  const SparseFragments& first = of_lane(lanes, 0);
  const int quad = row % 8 * 4, is_lower = row / 8;
  if (first.type == DType::i8)
    return of_lane(lanes, quad + group / 8 * 2 + is_lower).metadata >> group % 8 * 4 & 15;
  const uint32_t word = of_lane(lanes, quad + 2 * first.selector + group / 4).metadata;
  return word >> (16 * is_lower + group % 4 * 4) & 15;
}

template <class Sum, int kPerWord>
void multiply(void* const* lanes) {
  Sum a[16][8 * kPerWord], b[16 * kPerWord][8];
  for (int lane = 0; lane < 32; ++lane) {
    const SparseFragments& own = of_lane(lanes, lane);
    const auto element = [&](uint4 words, int word, int i) -> Sum {
      const uint32_t bits =
          std::bit_cast<std::array<uint32_t, 4>>(words)[word] >> 32 / kPerWord * i;
      if constexpr (kPerWord == 4) return int8_t(bits);
      return value_of(own.type, bits & 0xffff);
    };
    for (int word = 0; word < 4; ++word) {
      for (int i = 0; i < kPerWord; ++i) {
        a[lane / 4 + word % 2 * 8][(lane % 4 + word / 2 * 4) * kPerWord + i] =
            element(own.a, word, i);
        b[(lane % 4 + word * 4) * kPerWord + i][lane / 4] = element(own.b, word, i);
      }
    }
  }
  for (int row = 0; row < 16; ++row) {
    Sum eight[8] = {};
    for (int group = 0; group < 4 * kPerWord; ++group) {
      const int metadata = metadata_of(lanes, row, group);
      const int first = metadata & 3, second = metadata >> 2;
      if (first >= second) fault("the metadata of mma.sp is not ordered");
      for (int j = 0; j < 8; ++j) {
        eight[j] += a[row][2 * group] * b[4 * group + first][j] +
                    a[row][2 * group + 1] * b[4 * group + second][j];
      }
    }
    for (int j = 0; j < 8; ++j) {
      Sum& sum = static_cast<Sum*>(of_lane(lanes, row % 8 * 4 + j / 2).d)[row / 8 * 2 + j % 2];
      sum = kPerWord == 4 ? Sum(int64_t(sum) + int64_t(eight[j])) : sum + eight[j];  // int32 wraps
    }
  }
}

}  // namespace

void multiply_sparse(SparseFragments own) {
  meet(~0u, &own, own.type == DType::i8 ? multiply<int32_t, 4> : multiply<float, 2>);
}

}  // namespace gk::emulator
