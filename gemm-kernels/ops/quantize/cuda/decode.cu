// The decoders are sources of chunks, which the converting kernel stores in any type.
#include <utility>

#include "core/formats.h"
#include "device/copy.h"
#include "ops/quantize/cuda/decode.h"
#include "ops/quantize/cuda/rescale.cuh"

namespace gk::cuda {
namespace {

struct AllLevels {
  float of_code[kTypeCount][16];
};

constexpr AllLevels all_levels() {
  AllLevels levels = {};
  for (const TypeRow& row : kTypes) {
    for (int code = 0; code < 16; ++code) levels.of_code[int(row.type)][code] = row.levels[code];
  }
  return levels;
}

// In global memory, where a warp's 16 different addresses cost one access; as constants, 16.
__device__ const AllLevels kLevels = all_levels();

GK_DEVICE float level_of(DType type, int code) { return __ldg(&kLevels.of_code[int(type)][code]); }

// What turns a level into a value. The difference is exact, so the value is rounded once.
struct Affine {
  float zero_point = 0.0f, scale = 1.0f;

  GK_DEVICE float operator()(float level) const { return (level - zero_point) * scale; }
};

GK_DEVICE Affine affine_at(const Scales& scales, const Scales& zero_points, Place at) {
  if (!scales.present()) return {};
  return {zero_point_at(zero_points, at.batch, at.row, at.col),
          load_float(scales.data, scales.type, scales.offset(at.batch, at.row, at.col))};
}

// Each chunk is one aligned word, or one byte of bits, and has one scale.
struct WordSource {
  static constexpr bool kWhole = true;

  struct Fetched {
    uint32_t codes = 0;
    Affine affine;
  };

  Operand x;
  Scales zero_points;

  GK_DEVICE Fetched fetch(Place at, int down = 0) const {
    const Matrix& codes = x.values;
    if (down >= rows_from(codes, at)) return {};
    at.row += down;
    const int64_t chunk = codes.offset(at.batch, at.row, at.col) >> kChunkShift;
    return {codes.type == DType::b1 ? static_cast<const uint8_t*>(codes.data)[chunk]
                                    : static_cast<const uint32_t*>(codes.data)[chunk],
            affine_at(x.scales, zero_points, at)};
  }

  GK_DEVICE Chunk unpack(const Fetched& fetched) const {
    const int bits = 8 >> packing_shift(x.values.type);
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const int code = fetched.codes >> bits * i & ((1 << bits) - 1);
      chunk.values[i] = fetched.affine(level_of(x.values.type, code));
    }
    return chunk;
  }
};

// Likewise for elements of a byte, of which a chunk is two words.
struct ByteSource {
  static constexpr bool kWhole = true;

  struct Fetched {
    uint2 codes = {};
    Affine affine;
  };

  Operand x;
  Scales zero_points;

  GK_DEVICE Fetched fetch(Place at, int down = 0) const {
    const Matrix& codes = x.values;
    if (down >= rows_from(codes, at)) return {};
    at.row += down;
    const int64_t chunk = codes.offset(at.batch, at.row, at.col) >> kChunkShift;
    return {static_cast<const uint2*>(codes.data)[chunk], affine_at(x.scales, zero_points, at)};
  }

  GK_DEVICE Chunk unpack(const Fetched& fetched) const {
    Chunk chunk;
    const auto as = [&](auto level) {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        const uint8_t code = (i < 4 ? fetched.codes.x : fetched.codes.y) >> i % 4 * 8;
        chunk.values[i] = fetched.affine(level(code));
      }
    };
    if (x.values.type == DType::e4m3) {
      as([](uint8_t code) { return fp8_to_float(DType::e4m3, code); });
    } else {
      const int sign = x.values.type == DType::i8 ? 128 : 0;
      as([&](uint8_t code) { return float((code ^ sign) - sign); });
    }
    return chunk;
  }
};

bool has_whole_words(const Operand& x, const Packing& packing) {
  const Matrix& codes = x.values;
  const int alignment = is_packed(codes.type) ? sizeof(uint32_t) : sizeof(uint2);
  return !packing.order.present() && x.scales.col_shift >= kChunkShift && codes.col_stride == 1 &&
         reinterpret_cast<uintptr_t>(codes.data) % alignment == 0 &&
         (codes.cols | codes.row_stride | codes.batch_stride) % kChunk == 0;
}

// Any strides, blocks and order.
template <bool kWholeOutput>
struct ElementSource {
  static constexpr bool kWhole = kWholeOutput;
  using Fetched = Chunk;

  Operand x;
  Packing packing;

  GK_DEVICE float value(Place at) const {
    const Matrix& codes = x.values;
    at.col = stored_column(packing.order, at.batch, at.col);
    const int64_t index = codes.offset(at.batch, at.row, at.col);
    const float level = is_packed(codes.type)
                            ? level_of(codes.type, load_code(codes.data, codes.type, index))
                            : load_float<true>(codes.data, codes.type, index);
    return affine_at(x.scales, packing.zero_points, at)(level);
  }

  GK_DEVICE Chunk fetch(Place at, int down = 0) const {
    at.row += down;
    Chunk chunk = {};
    if (at.row >= x.values.rows) return chunk;
#pragma unroll
    for (int i = 0; i < kChunk; ++i, ++at.col) {
      if (at.col < x.values.cols) chunk.values[i] = value(at);
    }
    return chunk;
  }

  GK_DEVICE Chunk unpack(const Chunk& chunk) const { return chunk; }
};

}  // namespace

void decode(const Operand& given, const Packing& packing, const Matrix& out, const Call& call) {
  Operand x = given;
  x.values.type = type_row(x.values.type).element;
  const Scales& global = packing.global_scales;
  if (!has_whole_chunks(out)) {
    rescale<1>(ElementSource<false>{x, packing}, Rescale::multiply, global, out, call);
  } else if (!has_whole_words(x, packing)) {
    rescale<1>(ElementSource<true>{x, packing}, Rescale::multiply, global, out, call);
  } else if (is_packed(x.values.type)) {
    rescale<4>(WordSource{x, packing.zero_points}, Rescale::multiply, global, out, call);
  } else {
    rescale<4>(ByteSource{x, packing.zero_points}, Rescale::multiply, global, out, call);
  }
}

Matrix decoded_copy(const Operand& x, const Packing& packing, DType type, Call& call) {
  const Matrix out = take_matrix(type, x.values.batches, x.values.rows, x.values.cols, call);
  if (out.batches > 0 && out.rows > 0 && out.cols > 0) decode(x, packing, out, call);
  return out;
}

Operand decoded_weights(const Operand& x, Packing packing, DType type, Call& call) {
  const Scales left = type == DType::f32 ? Scales{} : std::exchange(packing.global_scales, {});
  return {decoded_copy(x, packing, type, call), left};
}

}  // namespace gk::cuda
