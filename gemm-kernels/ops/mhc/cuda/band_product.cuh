// The squares of a tile of one band, and its product with the band's part of `fn`, which stays in
// registers. Tensor cores multiply bf16 pieces whose sum is each value: as accurate as fp32.
#pragma once

#include "ops/mhc/cuda/bands.cuh"
#include "ptx/cache.cuh"
#include "ptx/mma.cuh"
#include "ptx/shared.cuh"

namespace gk::cuda {

inline constexpr int kBandThreads = 256, kBandWarps = kBandThreads / 32;
inline constexpr int kTileTokens = 16;
inline constexpr int kMixesInTile = 8, kAllMixTiles = kMixes / kMixesInTile;
inline constexpr int kMostPieces = 3;

// In shared memory, a token's row has its four streams' parts one after another.
template <DType kType>
struct BandTile {
  static constexpr int kElementBytes = size_of(kType), kCols = kBandBytes / kElementBytes;
  // The padding puts the chunks that two neighbouring rows give to 8 lanes in different banks.
  static constexpr int kRowBytes = kStreams * kBandBytes + (kElementBytes == 2 ? 64 : 16);
  static constexpr int kBytes = kTileTokens * kRowBytes;

  GK_DEVICE static PackedChunk<kElementBytes> chunk_at(uint32_t address) {
    return ptx::shared_at<PackedChunk<kElementBytes>>(address);
  }
};

// A chunk as bf16 pieces, from the largest. Three hold any fp32 value, and two any fp16 value.
template <int kPieces>
struct Pieces {
  uint32_t words[kPieces][kChunk / 2];

  GK_DEVICE static Pieces of(Chunk rest) {
    Pieces pieces;
#pragma unroll
    for (auto& piece : pieces.words) {
#pragma unroll
      for (int i = 0; i < kChunk / 2; ++i) {
        piece[i] = pack_16bit(DType::bf16, rest.values[2 * i], rest.values[2 * i + 1]);
        rest.values[2 * i] -= __uint_as_float(piece[i] << 16);
        rest.values[2 * i + 1] -= __uint_as_float(piece[i] & 0xffff0000u);
      }
    }
    return pieces;
  }
};

// A warp has half of one stream's part, in strips of 32 columns. A lane has one chunk of a strip's
// row, which it feeds to two multiplications: any order of the columns serves, if both share it.
template <DType kType, int kMixTiles>
class BandProduct {
 public:
  static constexpr int kSums = 1 + kMixTiles * kMixesInTile;  // of a token
  using Sums = float[kTileTokens * kSums];

  GK_DEVICE BandProduct(int64_t first_col, int first_mix)
      : first_{threadIdx.x / 32 * kWarpCols / Tile::kCols, first_mix + lane_row(),
               first_col + lane_col() % Tile::kCols} {}

  // With few tokens `fn` is nearly all that is read, and it can set out before they are ready.
  GK_DEVICE void prefetch(const Matrix& fn) const {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const Place at = place_of(i);
      const int64_t bytes = fn.offset(at.batch, at.row, at.col) * size_of(fn.type);
      ptx::prefetch_to_l2_if(static_cast<const char*>(fn.data) + bytes, at.col < fn.cols);
    }
  }

  GK_DEVICE void load(const Matrix& fn, bool has_whole_chunks) {
    Chunk chunks[kChunks];
    if (!has_whole_chunks) {
      fetch(StridedSource{fn}, chunks);
    } else if (fn.type == DType::f32) {
      fetch(WholeSource<4>{fn}, chunks);
    } else {
      fetch(WholeSource<2>{fn}, chunks);
    }
#pragma unroll
    for (int i = 0; i < kChunks; ++i)
      weights_[i / kMixTiles][i % kMixTiles] = Pieces<kMostPieces>::of(chunks[i]);
  }

  // This warp's sums for the tile at `address`, which has zeros from column `cols` on.
  GK_DEVICE void sum(uint32_t address, int cols, Sums& sums) const {
    Products products = {};
    float squares[2] = {};
    address += lane_row() * Tile::kRowBytes + lane_col() * Tile::kElementBytes;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip, address += kStripCols * Tile::kElementBytes) {
      // With this branch the compiler splits one strip at a time, and fp16's pieces fit registers.
      if (kType == DType::f16 && warp_col() % Tile::kCols + strip * kStripCols >= cols) break;
      const auto upper = read_chunk(address, squares[0]);
      const auto lower = read_chunk(address + 8 * Tile::kRowBytes, squares[1]);
      multiply(products, upper, lower, weights_[strip]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float* of_token = sums + (lane_row() + 8 * half) * kSums;
      squares[half] += __shfl_xor_sync(kAllLanes, squares[half], 1);
      squares[half] += __shfl_xor_sync(kAllLanes, squares[half], 2);
      if (threadIdx.x % 4 == 0) of_token[0] = squares[half];
#pragma unroll
      for (int i = 0; i < 2 * kMixTiles; ++i) {
        const int tile = i / 2, held = 2 * half + i % 2;
        of_token[1 + tile * kMixesInTile + threadIdx.x % 4 * 2 + i % 2] =
            products.large[tile][held] + products.small[tile][held];
      }
    }
  }

 private:
  using Tile = BandTile<kType>;
  static constexpr int kWarpCols = kStreams * Tile::kCols / kBandWarps;
  static constexpr int kStripCols = 4 * kChunk, kStrips = kWarpCols / kStripCols;
  static constexpr int kChunks = kStrips * kMixTiles;  // of `fn`, in a lane
  static constexpr int kPieces = kType == DType::bf16 ? 1 : kType == DType::f16 ? 2 : kMostPieces;

  // Apart, since tensor cores cut a sum's last bit off at each step, and few steps are large.
  struct Products {
    float large[kMixTiles][4], small[kMixTiles][4];
  };

  // This lane's row in a fragment, and the place of its first chunk in the tile's row.
  GK_DEVICE static int lane_row() { return threadIdx.x % 32 / 4; }
  GK_DEVICE static int lane_col() { return warp_col() + threadIdx.x % 4 * kChunk; }
  GK_DEVICE static int warp_col() { return threadIdx.x / 32 * kWarpCols; }

  GK_DEVICE Place place_of(int chunk) const {
    return {first_.batch, first_.row + chunk % kMixTiles * kMixesInTile,
            first_.col + chunk / kMixTiles * kStripCols};
  }

  template <class Source>
  GK_DEVICE void fetch(const Source& fn, Chunk (&chunks)[kChunks]) const {
    typename Source::Fetched fetched[kChunks];
#pragma unroll
    for (int i = 0; i < kChunks; ++i) fetched[i] = fn.fetch(place_of(i));
#pragma unroll
    for (int i = 0; i < kChunks; ++i) chunks[i] = fn.unpack(fetched[i]);
  }

  GK_DEVICE static Pieces<kPieces> read_chunk(uint32_t address, float& squares) {
    const auto packed = Tile::chunk_at(address);
    const Chunk chunk = packed.unpack(kType);
    add_products(squares, chunk, chunk);
    if constexpr (kType == DType::bf16) {
      return {{{packed.words[0], packed.words[1], packed.words[2], packed.words[3]}}};
    } else {
      return Pieces<kPieces>::of(chunk);
    }
  }

  // Leaves out the products of pieces that lie below fp32's last bit.
  GK_DEVICE static void multiply(Products& products, const Pieces<kPieces>& upper,
                                 const Pieces<kPieces>& lower,
                                 const Pieces<kMostPieces> (&weights)[kMixTiles]) {
#pragma unroll
    for (int depth = kMostPieces - 1; depth >= 0; --depth) {
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        if (piece > depth) continue;
#pragma unroll
        for (int word = 0; word < kChunk / 2; word += 2) {
          const uint4 a = {upper.words[piece][word], lower.words[piece][word],
                           upper.words[piece][word + 1], lower.words[piece][word + 1]};
#pragma unroll
          for (int tile = 0; tile < kMixTiles; ++tile) {
            const auto& b = weights[tile].words[depth - piece];
            ptx::multiply_fragments<DType::bf16, DType::bf16>(
                (depth == 0 ? products.large : products.small)[tile], a,
                uint2{b[word], b[word + 1]});
          }
        }
      }
    }
  }

  Place first_;  // of this lane's chunks of `fn`
  Pieces<kMostPieces> weights_[kStrips][kMixTiles];
};

}  // namespace gk::cuda
