#include "fragments.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <array>
#include <bit>
#include <cstring>
#include <deque>
#include <vector>

#include "copies.h"
#include "sparse_products.h"

namespace gk::emulator {
namespace {

template <class T>
T& of_lane(void* const* lanes, int lane) {
  if (lanes[lane] == nullptr) fault("a matrix instruction lacks one of its lanes");
  return *static_cast<T*>(lanes[lane]);
}

// Each code's value.
const float* values_of(DType type) {
  static std::vector<float> tables[kTypeCount];
  std::vector<float>& table = tables[int(type)];
  while (table.size() < 1u << 8 * size_of(type)) {
    const uint16_t code = table.size();
    const auto fp8 = type == DType::e4m3 ? __NV_E4M3 : __NV_E5M2;
    table.push_back(type == DType::bf16  ? std::bit_cast<float>(code << 16)
                    : type == DType::f16 ? __half2float(__ushort_as_half(code))
                                         : __half2float(__nv_cvt_fp8_to_halfraw(code, fp8)));
  }
  return table.data();
}

struct Move {
  uint32_t address;
  uint16_t pairs[4][2];
  int count;
  bool transposed, stores;
};

void move_fragments(void* const* lanes) {
  const Move& first = of_lane<Move>(lanes, 0);
  for (int line = 0; line < 8 * first.count; ++line) {
    auto* memory =
        reinterpret_cast<uint16_t*>(shared_bytes_at(of_lane<Move>(lanes, line).address, 16, 16));
    for (int i = 0; i < 8; ++i) {
      const int row = first.transposed ? i : line % 8, col = first.transposed ? line % 8 : i;
      uint16_t& held = of_lane<Move>(lanes, 4 * row + col / 2).pairs[line / 8][col % 2];
      first.stores ? memory[i] = held : held = memory[i];
    }
  }
}

// 32 bytes of K for each of up to 256 rows, K first.
struct Operand {
  float values[32][256];

  void set(int row, int byte, uint32_t word, const float* table, int bytes) {
    for (int i = 0; i < 4; i += bytes)
      values[(byte + i) / bytes][row] = table[word >> 8 * i & ((1u << 8 * bytes) - 1)];
  }

  void set_lane(int lane, uint4 words, DType type) {
    const uint32_t four[] = {words.x, words.y, words.z, words.w};
    const float* table = values_of(type);
    for (int i = 0; i < 4; ++i)
      set(lane / 4 + i % 2 * 8, lane % 4 * 4 + i / 2 * 16, four[i], table, size_of(type));
  }

  void read(uint64_t descriptor, DType type, bool transposed, int first_row, int rows) {
    if (descriptor >> 62 != 1) fault("only the 128-byte swizzle is emulated");
    const auto field = [&](int shift) { return uint32_t(descriptor >> shift & 0x3fff) << 4; };
    const uint32_t start = field(0), next_square = field(16), next_eight = field(32);
    const float* table = values_of(type);
    const auto piece = [](uint32_t address) { return shared_bytes_at(swizzled(address), 16, 16); };
    for (int i = 0; i < 2 * rows; ++i) {
      if (transposed) {
        const int k = i % 16, row = first_row + i / 16 * 8;
        const auto* codes = reinterpret_cast<uint16_t*>(piece(
            start + row / 64 * next_square + k / 8 * next_eight + k % 8 * 128 + row % 64 * 2));
        for (int j = 0; j < 8; ++j) values[k][row - first_row + j] = table[codes[j]];
      } else {
        const int row = first_row + i / 2, byte = i % 2 * 16;
        const auto* words =
            reinterpret_cast<uint32_t*>(piece(start + row / 8 * next_eight + row % 8 * 128 + byte));
        for (int j = 0; j < 4; ++j) set(i / 2, byte + 4 * j, words[j], table, size_of(type));
      }
    }
  }
} a_side, b_side;

// Sixteen rows of `a_side` by `width` of `b_side`, into the lanes' sums.
void multiply(float* const* sums, int width, int depth, bool accumulates) {
  for (int row = 0; row < 16; ++row) {
    for (int first = 0; first < width; first += 8) {
      float eight[8] = {};
      for (int k = 0; k < depth; ++k) {
        for (int j = 0; j < 8; ++j) eight[j] += a_side.values[k][row] * b_side.values[k][first + j];
      }
      for (int j = 0; j < 8; ++j) {
        float& sum = sums[row % 8 * 4 + j / 2][first / 2 + row / 8 * 2 + j % 2];
        sum = accumulates ? sum + eight[j] : eight[j];
      }
    }
  }
}

struct Fragments {
  float* d;
  DType a_type, b_type;
  uint4 a;
  uint2 b;
};

using Group = std::vector<std::array<Product, 32>>;

struct Products {
  Group open;
  std::deque<Group> committed;
} of_warps[kMostThreads / 32];

void carry_out(const std::array<Product, 32>& lanes) {
  const Product& first = lanes[0];
  float* sums[32];
  for (int lane = 0; lane < 32; ++lane) {
    const Product& own = lanes[lane];
    if (own.a != first.a || own.b != first.b) fault("lanes disagree on a descriptor");
    if (first.a == 0) a_side.set_lane(lane, own.a_words, first.a_type);
    sums[lane] = static_cast<float*>(own.d);
  }
  if (first.metadata) return carry_out_sparse(lanes);
  if (first.a != 0)
    a_side.read(first.a, first.a_type, first.transposes_a, thread_number() % 128 / 32 * 16, 16);
  b_side.read(first.b, first.b_type, first.transposes_b, 0, first.width);
  multiply(sums, first.width, 32 / size_of(first.a_type), first.accumulates);
}

}  // namespace

float value_of(DType type, uint32_t bits) { return values_of(type)[bits]; }

uint32_t bits_of_16(DType type, float value) {
  return type == DType::bf16 ? __bfloat16_as_ushort(__float2bfloat16_rn(value))
                             : __half_as_ushort(__float2half_rn(value));
}

uint64_t shuffle_bits(uint32_t mask, uint64_t bits, int source) {
  struct Request {
    uint64_t given;
    int source;
    uint64_t taken = ~uint64_t{0};
  } request{bits, source};
  meet(mask, &request, [](void* const* lanes) {
    for (int i = 0; i < 32; ++i) {
      Request* own = static_cast<Request*>(lanes[i]);
      if (own && lanes[own->source]) own->taken = of_lane<Request>(lanes, own->source).given;
    }
  });
  return request.taken;
}

uint4 load_fragments(uint32_t address, bool transposed) {
  Move move{address, {}, 4, transposed, false};
  meet(~0u, &move, move_fragments);
  return std::bit_cast<uint4>(move.pairs);
}

void store_fragments(uint32_t address, uint4 words, int count, bool transposed) {
  Move move{address, {}, count, transposed, true};
  memcpy(move.pairs, &words, sizeof words);
  meet(~0u, &move, move_fragments);
}

uint32_t transpose_fragment(uint32_t pair) {
  const int row = lane_number() / 4, col = lane_number() % 4 * 2;
  const auto at = [&](int from) {
    return uint32_t(shuffle_bits(~0u, pair, 4 * from + row / 2) >> row % 2 * 16 & 0xffff);
  };
  const uint32_t low = at(col);
  return low | at(col + 1) << 16;
}

void multiply_fragments(float* d, DType a_type, uint4 a, DType b_type, uint2 b) {
  Fragments fragments{d, a_type, b_type, a, b};
  meet(~0u, &fragments, [](void* const* lanes) {
    const Fragments& first = of_lane<Fragments>(lanes, 0);
    const float* table = values_of(first.b_type);
    const int bytes = size_of(first.b_type);
    float* sums[32];
    for (int lane = 0; lane < 32; ++lane) {
      const Fragments& own = of_lane<Fragments>(lanes, lane);
      a_side.set_lane(lane, own.a, own.a_type);
      b_side.set(lane / 4, lane % 4 * 4, own.b.x, table, bytes);
      b_side.set(lane / 4, lane % 4 * 4 + 16, own.b.y, table, bytes);
      sums[lane] = own.d;
    }
    multiply(sums, 8, 32 / bytes, true);
  });
}

void forget_products() {
  for (Products& products : of_warps) products.open.clear(), products.committed.clear();
}

void start_product(Product product) {
  meet(~0u, &product, [](void* const* lanes) {
    auto& all = of_warps[thread_number() / 32].open.emplace_back();
    for (int lane = 0; lane < 32; ++lane) all[lane] = of_lane<Product>(lanes, lane);
  });
}

void commit_products() {
  meet(~0u, nullptr, [](void* const*) {
    Products& products = of_warps[thread_number() / 32];
    products.committed.emplace_back().swap(products.open);
  });
}

void finish_products(int groups_left) {
  meet(~0u, &groups_left, [](void* const* lanes) {
    auto& groups = of_warps[thread_number() / 32].committed;
    for (; int(groups.size()) > of_lane<int>(lanes, 0); groups.pop_front()) {
      for (const auto& product : groups.front()) carry_out(product);
    }
  });
}

}  // namespace gk::emulator
