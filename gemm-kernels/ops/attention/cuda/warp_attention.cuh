// One warp's attention. Keys lie on the 16-row side of mma.sync and queries on its side of 8, so a
// few queries waste little. With r = lane / 4 and q = lane % 4, a lane has the logits of keys r and
// r + 8 for the rows 2q and 2q + 1 of each octet.
#pragma once

#include "ops/attention/cuda/pipeline.cuh"
#include "ops/attention/cuda/results.cuh"
#include "ptx/mma.cuh"

namespace gk::cuda {

template <class T>
class WarpAttention {
  static constexpr int kOctets = T::kUnitRows / 8;

 public:
  // `factor` takes a product to a logit in powers of two.
  GK_DEVICE WarpAttention(const DecodeParams& p, const Job& job, int first_row, float factor) {
    each_row([&](int octet, int half, Row& row) {
      const int index = first_row + 8 * octet + 2 * (lane() % 4) + half;
      const SeenKeys seen(p, job.first_position + job.rows.token(p, index));
      row.first_key = seen.first - int(lane() / 4);
      row.keys = index < job.rows.count ? seen.end - seen.first : 0;
      row.factor = factor;
    });
  }

  // `address` is that of the warp's first row.
  GK_DEVICE void read_queries(uint32_t address, int line_stride, DType type) {
    const int r = lane() / 4, q = lane() % 4;
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const uint32_t row = address + (8 * octet + r) * kLineBytes;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const auto at = [&](int byte) {
          return row + step / 4 * line_stride + swizzled(r, step % 4 * 32 + byte);
        };
        // A lane gets four neighbouring bytes of an FP8 key, so it needs those columns.
        queries_[octet][step] = T::kBytes == 1 ? ptx::shared_at<uint2>(at(8 * q))
                                               : uint2{ptx::shared_at<uint32_t>(at(4 * q)),
                                                       ptx::shared_at<uint32_t>(at(16 + 4 * q))};
      }
      if (T::kMath == DType::f16 && type == DType::bf16) narrow_queries(octet);
    }
  }

  // `mask` has a bit for each of the tile's keys that exists.
  GK_DEVICE void attend(uint32_t tile, int first_key, uint32_t mask, float cap) {
    const uint32_t own_mask = mask >> lane() / 4;
    constexpr int kNoKey = -2 * kLargestCount;
    const int keys[2] = {own_mask & 1 ? first_key : kNoKey,
                         own_mask & 256 ? first_key + 8 : kNoKey};
    const uint32_t own_row = tile + lane() % 16 * kLineBytes;
    float logits[kOctets][4];
    multiply_keys(own_row, logits);
    each_logit(logits, [&](float& logit, int, const Row& row) { logit *= row.factor; });
    if (cap > 0.0f)
      each_logit(logits, [&](float& logit, int, const Row&) { logit = soft_cap(logit, cap); });
    bool grows = false;
    each_logit(logits, [&](float& logit, int key, const Row& row) {
      if (uint32_t(keys[key]) - uint32_t(row.first_key) >= row.keys) logit = -INFINITY;
      grows |= logit > row.largest;
    });
    if (__any_sync(kAllLanes, grows)) raise_largest(logits);
    each_logit(logits, [&](float& logit, int, Row& row) {
      row.total += logit = two_to_the(logit - row.largest + T::kLift);
    });
    uint2 weights[kOctets];
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const float* w = logits[octet];
      weights[octet] = {ptx::transpose_fragment(pack_16bit(T::kMath, w[0], w[1])),
                        ptx::transpose_fragment(pack_16bit(T::kMath, w[2], w[3]))};
    }
    add_values(own_row + T::kValueOffset + first_col() * T::kBytes / kLineBytes * T::kLineStride,
               weights);
  }

  // The first `count` rows, `kResultPitch` apart.
  GK_DEVICE void write(uint32_t address, int count) {
    each_row([&](int octet, int half, Row& row) {
      const int index = 8 * octet + 2 * (lane() % 4) + half;
      const uint32_t to = address + index * T::kResultPitch;
#pragma unroll
      for (int distance = 4; distance < 32; distance *= 2)
        row.total += __shfl_xor_sync(kAllLanes, row.total, distance);
      if (index >= count) return;
      if (lane() < 4 && first_col() == 0)
        ptx::shared_at<float2>(to + 4 * T::kValueSize) = {row.largest, row.total};
#pragma unroll
      for (int i = 0; i < 2 * kValueSteps; ++i) {
        const int col = T::kBytes == 1 ? lane() / 4 * 2 + i % 2 : lane() / 4 + i % 2 * 8;
        ptx::shared_at<float>(to + 4 * (first_col() + i / 2 * 16 + col)) =
            sums_[octet][i / 2][i % 2 * 2 + half];
      }
    });
  }

 private:
  static constexpr int kSteps = T::kSize / 16, kValueSteps = T::kValueSize / T::kHalves / 16;

  struct Row {
    int first_key;  // less r
    uint32_t keys;
    float factor;
    float largest = -FLT_MAX, total = 0.0f;  // the latter over this lane's keys
  };

  GK_DEVICE static int first_col() { return threadIdx.x / 32 % T::kHalves * 16 * kValueSteps; }
  GK_DEVICE static uint32_t lane() { return threadIdx.x % 32; }

  template <class Visit>
  GK_DEVICE void each_row(Visit visit) {
#pragma unroll
    for (int i = 0; i < 2 * kOctets; ++i) visit(i / 2, i % 2, rows_[i / 2][i % 2]);
  }

  template <class Visit>
  GK_DEVICE void each_logit(float (&logits)[kOctets][4], Visit visit) {
#pragma unroll
    for (int i = 0; i < 4 * kOctets; ++i)
      visit(logits[i / 4][i % 4], i / 2 % 2, rows_[i / 4][i % 2]);
  }

  // From bf16 to f16. A power of two for each row brings it into range, and the logits undo that.
  GK_DEVICE void narrow_queries(int octet) {
    uint32_t both = 0;
#pragma unroll
    for (const uint2 words : queries_[octet])
      both = __vmaxu2(both, __vmaxu2(words.x & 0x7fff7fff, words.y & 0x7fff7fff));
    uint32_t amax = larger(both << 16, both & 0xffff0000);
    amax = larger(amax, __shfl_xor_sync(kAllLanes, amax, 1));
    amax = larger(amax, __shfl_xor_sync(kAllLanes, amax, 2));
    const float scale = fp16_scale_for(amax), inverse = reciprocal(scale);
    const auto narrowed = [&](uint32_t word) {
      return pack_16bit(DType::f16, float_of(word << 16) * inverse,
                        float_of(word & 0xffff0000) * inverse);
    };
#pragma unroll
    for (uint2& words : queries_[octet]) words = {narrowed(words.x), narrowed(words.y)};
#pragma unroll
    for (int half = 0; half < 2; ++half)
      rows_[octet][half].factor *= __shfl_sync(kAllLanes, scale, 4 * (2 * (lane() % 4) + half));
  }

  // Of the `step`th 32 bytes of each of the tile's rows.
  GK_DEVICE static uint32_t piece(uint32_t own_row, int step) {
    return own_row + step / 4 * T::kLineStride + swizzled(lane(), step % 4 * 32 + lane() / 16 * 16);
  }

  GK_DEVICE static uint32_t widened(uint32_t four, int pair) {
    return fp8_pair_to_f16(T::kCache, four, pair);
  }

  GK_DEVICE void multiply_keys(uint32_t own_row, float (&logits)[kOctets][4]) const {
    // Each product waits for the one before it in its chain. Latent heads lack registers for two.
    constexpr int kChains = kOctets > 1 || T::kLatent ? 1 : 2;
    float chains[kChains][kOctets][4] = {};
    const auto multiply = [&](int step, uint4 keys) {
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        ptx::multiply_fragments<T::kMath, T::kMath>(chains[step % kChains][octet], keys,
                                                    queries_[octet][step]);
      }
    };
#pragma unroll
    for (int step = 0; step < T::kSize * T::kBytes / 32; ++step) {
      const uint4 k = ptx::load_fragments(piece(own_row, step));
      if constexpr (T::kBytes == 2) {
        multiply(step, k);
      } else {
        multiply(2 * step, {widened(k.x, 0), widened(k.y, 0), widened(k.x, 1), widened(k.y, 1)});
        multiply(2 * step + 1,
                 {widened(k.z, 0), widened(k.w, 0), widened(k.z, 1), widened(k.w, 1)});
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * kOctets; ++i)
      logits[i / 4][i % 4] =
          kChains == 1 ? chains[0][i / 4][i % 4] : chains[0][0][i] + chains[kChains - 1][0][i];
  }

  GK_DEVICE void raise_largest(const float (&logits)[kOctets][4]) {
    each_row([&](int octet, int half, Row& row) {
      float next = fmaxf(row.largest, fmaxf(logits[octet][half], logits[octet][2 + half]));
#pragma unroll
      for (int distance = 4; distance < 32; distance *= 2)
        next = fmaxf(next, __shfl_xor_sync(kAllLanes, next, distance));
      const float correction = two_to_the(row.largest - next);
      row.largest = next;
      row.total *= correction;
#pragma unroll
      for (auto& four : sums_[octet]) four[half] *= correction, four[2 + half] *= correction;
    });
  }

  GK_DEVICE void add_values(uint32_t own_row, const uint2 (&weights)[kOctets]) {
    const auto multiply = [&](int step, uint4 values) {
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet)
        ptx::multiply_fragments<T::kMath, T::kMath>(sums_[octet][step], values, weights[octet]);
    };
    // FP8 is transposed in pairs of columns, which then become rows r and r + 8.
    const auto unpaired = [](uint32_t first_keys, uint32_t last_keys) {
      const uint32_t a = __byte_perm(first_keys, 0, 0x3120), b = __byte_perm(last_keys, 0, 0x3120);
      return uint4{widened(a, 0), widened(a, 1), widened(b, 0), widened(b, 1)};
    };
#pragma unroll
    for (int step = 0; step < kValueSteps * T::kBytes / 2; ++step) {
      const uint4 v = ptx::load_fragments<true>(piece(own_row, step));
      if constexpr (T::kBytes == 2) {
        multiply(step, {v.x, v.z, v.y, v.w});
      } else {
        multiply(2 * step, unpaired(v.x, v.y));
        multiply(2 * step + 1, unpaired(v.z, v.w));
      }
    }
  }

  uint2 queries_[kOctets][kSteps] = {};
  float sums_[kOctets][kValueSteps][4] = {};
  Row rows_[kOctets][2];
};

}  // namespace gk::cuda
