// A thread's part of a step's products, and the variants of attention that act on it.
//
// A warp has one or two slabs of 16 rows. mma.sync and wgmma both give a thread rows lane / 4 and
// lane / 4 + 8 of a slab, and of every eight columns those at 2 (lane % 4) and the next.
#pragma once

#include "ops/attention/tiled/jobs.cuh"
#include "ptx/order.cuh"

namespace gk::cuda::tiled {

// Of a thread's `i`th value: which of its two rows, and the column less `first_col_of_thread`.
GK_DEVICE constexpr int half_of(int i) { return i / 2 % 2; }
GK_DEVICE constexpr int col_of(int i) { return i / 4 * 8 + i % 2; }
GK_DEVICE int first_col_of_thread() { return ptx::thread_index() % 4 * 2; }

// Within the tile.
template <int kSlabs>
GK_DEVICE int row_of_thread(int slab, int half = 0) {
  const uint32_t thread = ptx::thread_index();
  return (thread / 32 * kSlabs + slab) * 16 + thread % 32 / 4 + 8 * half;
}

template <int kCount>
GK_DEVICE void pack_weights(DType type, const float (&values)[kCount],
                            uint32_t (&pairs)[kCount / 2]) {
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i)
    pairs[i] = pack_16bit(type, values[2 * i], values[2 * i + 1]);
}

// Four of one row to a word. wgmma takes them for neighbours, and `ValueTiles` follows suit.
template <int kCount>
GK_DEVICE void pack_fp8_weights(const float (&values)[kCount], uint32_t (&fours)[kCount / 4]) {
#pragma unroll
  for (int i = 0; i < kCount / 4; ++i) {
    const float* own = values + i / 2 * 8 + i % 2 * 2;
    fours[i] = pack_fp8(DType::e4m3, own[0], own[1]) | pack_fp8(DType::e4m3, own[4], own[5]) << 16;
  }
}

template <class T>
class Logits {
 public:
  static constexpr int kCount = T::kStep / 2;
  using Values = float[kCount];

  // `row` is the first of the thread's two, within the tile.
  GK_DEVICE Logits(const Params& p, const Job& job, const Step& step, int row)
      : p_(p), job_(job), step_(step), row_(row) {}

  // Whether logits are more than the products times a positive factor.
  GK_DEVICE bool are_shaped() const {
    return problem_.softcap > 0.0f || problem_.slopes.present() || !(job_.factor > 0.0f);
  }

  // From products to logits in powers of two. `capped(i, tanh)` hears of each soft cap.
  template <class Capped>
  GK_DEVICE void shape(Values& x, Capped capped) const {
    const float factor = job_.factor;
#pragma unroll
    for (float& value : x) value *= factor;
    if (problem_.softcap > 0.0f) {
      const float cap = problem_.softcap * kLog2E, inverse = reciprocal(cap);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        capped(i, (x[i] = soft_cap(x[i], cap)) * inverse);
        if (i % 4 == 3)
          ptx::divide_schedule(step_.first_col < 0);  // or ptxas spills to overlap them
      }
    }
    if (const Matrix& slopes = problem_.slopes; slopes.present()) {
      const float slope = -kLog2E * load_factor(slopes.data, slopes.type,
                                                slopes.offset(0, job_.sequence, step_.query_head));
      const float ahead = first_col() - (first_row() + job_.diagonal);
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        x[i] = fmaf(slope, fabsf(ahead + (col_of(i) - 8 * half_of(i))), x[i]);
    }
  }

  // Every mask leaves a row one range of a step's columns.
  GK_DEVICE void hide(Values& x) const {
    if (step_.is_whole()) return;
    if (T::kTakesPages && step_.flags & Step::kLacksPages) hide_missing_pages(x);
    constexpr int kCell = AttentionProblem::kMaskCell;
    const uint32_t cells = step_.flags >> row_ / kCell * 2;
    const int own = first_col_of_thread(), from_first = first_row() - step_.first_col;
    const int first_shown = cells & 1 ? 0 : kCell;
    const int end_shown = smaller(cells & 2   ? T::kStep
                                  : cells & 1 ? kCell
                                              : 0,
                                  job_.cols - step_.first_col);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int first = larger(from_first + 8 * half + job_.low, first_shown) - own;
      const int end = smaller(from_first + 8 * half + job_.high + 1, end_shown) - own;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (half_of(i) == half && (col_of(i) < first || col_of(i) >= end)) x[i] = -INFINITY;
      }
    }
  }

  GK_DEVICE bool drops_some() const { return problem_.seed.present(); }

  // A bit for each value. The loop stays rolled, which keeps it from costing registers.
  GK_DEVICE uint64_t kept() const {
    const Dropout dropout = problem_.dropout_of(job_.sequence, step_.query_head);
    const int row = first_row(), col = first_col();
    uint64_t bits = 0;
#pragma unroll 1
    for (int eight = T::kStep - 8; eight >= 0; eight -= 8) {
      uint32_t four = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int own = row + 8 * half_of(i), streamed = col + eight + col_of(i);
        four |= (T::kOwnsKeys ? dropout.keeps(streamed, own) : dropout.keeps(own, streamed)) << i;
      }
      bits = bits << 4 | four;
    }
    return bits;
  }

  GK_DEVICE static void drop(Values& x, uint64_t kept, float factor = 1.0f) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) x[i] = kept >> i & 1 ? x[i] * factor : 0.0f;
  }

 private:
  GK_DEVICE void hide_missing_pages(Values& x) const {
    uint32_t missing = 0;  // a bit for each of the thread's columns
#pragma unroll 1
    for (int i = 0; i < kCount / 2; ++i)
      missing |= uint32_t{page_of_key(p_, job_, first_col() + i / 2 * 8 + i % 2) < 0} << i;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (missing >> (i / 4 * 2 + i % 2) & 1) x[i] = -INFINITY;
    }
  }

  GK_DEVICE int first_row() const { return job_.first_row + row_; }
  GK_DEVICE int first_col() const { return step_.first_col + first_col_of_thread(); }

  const Params& p_;
  const AttentionProblem& problem_ = p_.problem;
  const Job& job_;
  const Step& step_;
  const int row_;
};

// Writes one of a thread's two rows of sums, times `factor`. Every lane of the warp calls it.
template <int kCount>
GK_DEVICE void write_row(const Tokens& result, const Job& job, int row, int half,
                         const float (&sums)[kCount], float factor) {
  const int own = first_col_of_thread(), cols = job.first_row + row < job.rows ? result.size() : 0;
  const int64_t offset =
      result.offset(job.own_outer, job.own_first + job.first_row + row, job.head);
  const float* values = sums + 2 * half;
  if (result.first.type == DType::f32) {
    float* to = static_cast<float*>(result.first.data) + offset + own;
#pragma unroll
    for (int col = 0; col < 2 * kCount; col += 8) {
      if (col + own < cols)
        *reinterpret_cast<float2*>(to + col) = {values[col / 2] * factor,
                                                values[col / 2 + 1] * factor};
    }
    return;
  }
  // Neighbouring lanes trade pairs, so that four lanes write a whole sector.
  const bool is_odd = own & 2;
  const int first = is_odd ? own + 6 : own;
  uint16_t* to = static_cast<uint16_t*>(result.first.data) + offset + first;
#pragma unroll
  for (int col = 0; col < 2 * kCount; col += 16) {
    const auto pair = [&](int i) {
      return pack_16bit(result.first.type, values[i] * factor, values[i + 1] * factor);
    };
    const uint32_t low = pair(col / 2), high = pair(col / 2 + 4);
    const uint32_t theirs = __shfl_xor_sync(kAllLanes, is_odd ? low : high, 1);
    if (col + first < cols)
      *reinterpret_cast<uint2*>(to + col) = is_odd ? uint2{theirs, high} : uint2{low, theirs};
  }
}

}  // namespace gk::cuda::tiled
