// Chunks: the eight neighbouring elements of a row that a thread of a streaming kernel handles.
#pragma once

#include "device/convert.cuh"
#include "device/layout.h"
#include "device/tiling.cuh"

namespace gk::cuda {

inline constexpr int kChunkShift = 3;
inline constexpr int kChunk = 1 << kChunkShift;

// A thread's chunks lie up to `kChunk` rows `down` from one place, so that they share most of their
// address arithmetic. This counts those that exist.
GK_DEVICE int rows_from(const Matrix& matrix, Place at) {
  const int rows = larger<int64_t>(smaller<int64_t>(matrix.rows - at.row, kChunk), 0);
  return at.col < matrix.cols ? rows : 0;
}

struct Chunk {
  float values[kChunk];

  GK_DEVICE uint32_t amax_bits() const {
    float amax = 0.0f;
#pragma unroll
    for (const float value : values) amax = larger_magnitude(amax, value);
    return __float_as_uint(amax);
  }

  GK_DEVICE Chunk times(float factor) const {
    Chunk product;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) product.values[i] = values[i] * factor;
    return product;
  }
};

// A chunk as memory holds it, with `kBytes` to an element.
template <int kBytes>
struct alignas(kBytes == 1 ? 8 : 16) PackedChunk {
  uint32_t words[2 * kBytes];

  GK_DEVICE static PackedChunk* at(const Matrix& matrix, Place place, int down = 0) {
    const int64_t offset = matrix.offset(place.batch, place.row, 0) + place.col;
    char* first = static_cast<char*>(matrix.data) + offset * kBytes;
    return reinterpret_cast<PackedChunk*>(first + down * (matrix.row_stride * kBytes));
  }

  GK_DEVICE static PackedChunk pack(DType type, const Chunk& chunk) {
    if (type == kCommonType) return pack_as<kCommonType>(chunk);
    if constexpr (kBytes == 1) {
      if (type == DType::i8)
        return {pack_integers(type, chunk.values), pack_integers(type, chunk.values + 4)};
    }
    return pack_as<kOtherType>(chunk);
  }

  GK_DEVICE Chunk unpack(DType type) const {
    return type == kCommonType ? unpack_as<kCommonType>() : unpack_as<kOtherType>();
  }

 private:
  static constexpr DType kCommonType = kBytes == 1   ? DType::e4m3
                                       : kBytes == 2 ? DType::bf16
                                                     : DType::f32;
  static constexpr DType kOtherType = kBytes == 1   ? DType::e5m2
                                      : kBytes == 2 ? DType::f16
                                                    : DType::f32;

  template <DType kType>
  GK_DEVICE static PackedChunk pack_as(const Chunk& chunk) {
    PackedChunk packed;
#pragma unroll
    for (int i = 0; i < 2 * kBytes; ++i) {
      const float* v = chunk.values + i * 4 / kBytes;
      if constexpr (kBytes == 1) {
        packed.words[i] = pack_fp8(kType, v[0], v[1]) | pack_fp8(kType, v[2], v[3]) << 16;
      } else if constexpr (kBytes == 2) {
        packed.words[i] = pack_16bit(kType, v[0], v[1]);
      } else {
        packed.words[i] = __float_as_uint(v[0]);
      }
    }
    return packed;
  }

  template <DType kType>
  GK_DEVICE Chunk unpack_as() const {
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const uint32_t word = words[i * kBytes / 4];
      if constexpr (kBytes == 1) {
        chunk.values[i] = fp8_to_float(kType, word >> i % 4 * 8);
      } else if constexpr (kType == DType::f16) {
        chunk.values[i] = __half2float(__ushort_as_half(word >> i % 2 * 16));
      } else if constexpr (kType == DType::bf16) {
        chunk.values[i] = __uint_as_float(i % 2 ? word & 0xffff0000u : word << 16);
      } else {
        chunk.values[i] = __uint_as_float(word);
      }
    }
    return chunk;
  }
};

// Whether the matrix consists of PackedChunks.
inline bool has_whole_chunks(const Matrix& matrix) {
  return matrix.cols % kChunk == 0 && has_aligned_rows(matrix, size_of(matrix.type) == 1 ? 8 : 16);
}

// A source gives chunks in two steps, so that a kernel can have many loads in flight: `fetch`, then
// `unpack`. Elements outside it are zero. If it is `kWhole`, whole chunks go to the output too.
template <int kBytes>
struct WholeSource {
  static constexpr bool kWhole = true;
  using Fetched = PackedChunk<kBytes>;

  Matrix matrix;

  GK_DEVICE Fetched fetch(Place at, int down = 0) const {
    const Fetched* address = Fetched::at(matrix, at, down);
    Fetched fetched = {};
    if (down < rows_from(matrix, at)) fetched = *address;
    return fetched;
  }
  GK_DEVICE Chunk unpack(const Fetched& fetched) const { return fetched.unpack(matrix.type); }
};

struct StridedSource {
  static constexpr bool kWhole = false;
  using Fetched = Chunk;

  Matrix matrix;

  GK_DEVICE Chunk fetch(Place at, int down = 0) const {
    at.row += down;
    const int64_t first = matrix.offset(at.batch, at.row, at.col);
    const int64_t count = at.row < matrix.rows ? matrix.cols - at.col : 0;
    Chunk chunk = {};
    // Shifting the values along keeps them in registers without unrolling the type's branches.
#pragma unroll 1
    for (int i = 0; i < kChunk; ++i) {
#pragma unroll
      for (int j = 1; j < kChunk; ++j) chunk.values[j - 1] = chunk.values[j];
      chunk.values[kChunk - 1] =
          i < count ? load_float(matrix.data, matrix.type, first + i * matrix.col_stride) : 0.0f;
    }
    return chunk;
  }
  GK_DEVICE Chunk unpack(const Chunk& chunk) const { return chunk; }
};

// Calls `use` with the fastest source for `matrix`, given whether the output takes whole chunks.
template <class Use>
void with_source(const Matrix& matrix, bool whole_output, Use use) {
  const bool whole = whole_output && has_whole_chunks(matrix);
  if (whole && size_of(matrix.type) == 2) return use(WholeSource<2>{matrix});
  if (whole && size_of(matrix.type) == 4) return use(WholeSource<4>{matrix});
  use(StridedSource{matrix});
}

// Stores a thread's chunks, but for what lies outside `out`.
template <bool kWhole>
class ChunkWriter {
 public:
  GK_DEVICE ChunkWriter(const Matrix& out, Place at)
      : out_(out),
        col_(at.col),
        first_(out.offset(at.batch, at.row, 0)),
        rows_(rows_from(out, at)) {
    first_ += kWhole ? at.col : at.col * out.col_stride;
    asm("" : "+l"(first_), "+r"(rows_));  // or the compiler works them out again for each store
  }

  GK_DEVICE int rows() const { return rows_; }

  // For an output whose elements are known to have `kBytes`.
  template <int kBytes>
  GK_DEVICE void store_as(const Chunk& chunk, int down = 0) const {
    if constexpr (kWhole) {
      const auto packed = PackedChunk<kBytes>::pack(out_.type, chunk);
      char* address = static_cast<char*>(out_.data) + (first_ + down * out_.row_stride) * kBytes;
      if (down < rows_) *reinterpret_cast<PackedChunk<kBytes>*>(address) = packed;
    } else {
      store(chunk, down);
    }
  }

  GK_DEVICE void store(Chunk chunk, int down = 0) const {
    if constexpr (kWhole) {
      if (is_quantized(out_.type)) return store_as<1>(chunk, down);
      if (out_.type == DType::f32) return store_as<4>(chunk, down);
      store_as<2>(chunk, down);
    } else {
      const int64_t first = first_ + down * out_.row_stride;
      const int count = down < rows_ ? smaller<int64_t>(out_.cols - col_, kChunk) : 0;
#pragma unroll 1
      for (int i = 0; i < count; ++i) {
        store_float<true>(out_.data, out_.type, first + i * out_.col_stride, chunk.values[0]);
#pragma unroll
        for (int j = 1; j < kChunk; ++j) chunk.values[j - 1] = chunk.values[j];
      }
    }
  }

 private:
  const Matrix& out_;
  int64_t col_, first_;
  int rows_;
};

}  // namespace gk::cuda
