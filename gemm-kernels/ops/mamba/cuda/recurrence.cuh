// What the recurrent kernels share. A block takes 32 channels of one head through all tokens, a
// tile at a time, and does so once for each slice of 16 states. Four lanes share a channel.
#pragma once

#include <cfloat>

#include "ops/mamba/cuda/elements.cuh"

namespace gk::cuda::ssm {

inline constexpr int kRecurrentThreads = 128, kChannels = 32, kSlice = 16;
inline constexpr int kLanes = 4, kOwn = kSlice / kLanes;  // lanes to a channel, states to a lane

GK_HOST_DEVICE int64_t slices_of(const ScanInputs& in) {
  return larger<int64_t>(ceil_div<int64_t>(in.size, kSlice), 1);
}

// Tokens by columns of an array. Neighbouring threads take whichever lie closer in memory.
template <int kTokens, int kCols>
struct Patch {
  static constexpr int kEach = kTokens * kCols / kRecurrentThreads;

  int64_t batch, token, middle, col;
  int tokens, cols;  // that exist

  // Calls `visit(i, t, c, exists, offset)` for each of this thread's elements.
  template <class Visit>
  GK_DEVICE void each(const Array& array, Visit visit) const {
    const bool by_token = array.strides[1] == 1;
    unsigned thread = threadIdx.x;
    asm volatile("" : "+r"(thread));  // or every element's place is kept in registers, and spills
    const int t = by_token ? thread % kTokens : thread / kCols;
    const int c = by_token ? thread / kTokens : thread % kCols;
    const int down = by_token ? 0 : kRecurrentThreads / kCols;
    const int across = by_token ? kRecurrentThreads / kTokens : 0;
    const int64_t first = array.offset(batch, token + t, middle, col + c);
    const int64_t step = array.offset(0, down, 0, across);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int own_t = t + i * down, own_c = c + i * across;
      visit(i, own_t, own_c, own_t < tokens && own_c < cols, first + i * step);
    }
  }

  GK_DEVICE void fetch(const Array& array, uint32_t (&bits)[kEach]) const {
    each(array, [&](int i, int, int, bool exists, int64_t offset) {
      bits[i] = exists ? fetch_bits(array, offset) : 0;
    });
  }

  template <int kPitch>
  GK_DEVICE void stash(const Array& array, const uint32_t (&bits)[kEach],
                       float (&tile)[kTokens][kPitch]) const {
    each(array,
         [&](int i, int t, int c, bool, int64_t) { tile[t][c] = value_of(array.type, bits[i]); });
  }
};

// The block's part of the problem.
struct Strip {
  int64_t batch, head, channel, state, b_group, c_group;
  int channels, states;

  GK_DEVICE Strip(const ScanInputs& in, int64_t batch, const Place& at, int64_t slice)
      : batch(batch),
        head(at.row),
        channel(at.col),
        state(slice * kSlice),
        b_group(head / in.heads_per_b),
        c_group(head / in.heads_per_c),
        channels(smaller<int64_t>(in.channels - channel, kChannels)),
        states(smaller<int64_t>(in.size - state, kSlice)) {}

  template <int kTokens>
  GK_DEVICE Patch<kTokens, kChannels> of_channels(int64_t token, int64_t end) const {
    return {batch, token, head, channel, int(smaller<int64_t>(end - token, kTokens)), channels};
  }
  template <int kTokens>
  GK_DEVICE Patch<kTokens, kSlice> of_states(int64_t group, int64_t token, int64_t end) const {
    return {batch, token, group, state, int(smaller<int64_t>(end - token, kTokens)), states};
  }

  // Calls `visit(i, offset)` for those of this thread's states that exist, if the array does.
  template <class Visit>
  GK_DEVICE void each_state(const Array& array, int64_t row, Visit visit) const {
    const int c = threadIdx.x / kLanes, n = threadIdx.x % kLanes * kOwn;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      if (!array.present() || c >= channels || n + i >= states) continue;
      visit(i, array.offset(row, head, channel + c, state + n + i));
    }
  }
};

struct alignas(16) OwnStates {
  float values[kOwn];

  GK_DEVICE static OwnStates from(const Strip& strip, const Array& array, int64_t row) {
    OwnStates own = {};
    strip.each_state(array, row, [&](int i, int64_t at) { own.values[i] = load(array, at); });
    return own;
  }
  GK_DEVICE void to(const Strip& strip, const Array& array, int64_t row) const {
    strip.each_state(array, row, [&](int i, int64_t at) { store(array, at, values[i]); });
  }

  // A, as a power of two's exponent. It is finite, so that a step of 0 leaves a state as it is.
  GK_DEVICE static OwnStates rates(const ScanInputs& in, const Strip& strip) {
    OwnStates own = from(strip, in.A, 0);
#pragma unroll
    for (float& value : own.values) value = at_least(value * kLog2E, -FLT_MAX);
    return own;
  }
};

// A tile's inputs in shared memory. Tokens and channels that do not exist have a step of 0.
template <int kTokens>
struct Staged {
  using ByChannel = float[kTokens][kChannels + 1];
  using ByState = float[kTokens][kSlice + 4];

  alignas(16) ByState b, c;
  ByChannel x, step;
  float skip[kChannels], bias[kChannels];

  GK_DEVICE void load_constants(const ScanInputs& in, const Strip& strip) {
    const int c = threadIdx.x;
    if (c >= strip.channels) return;
    skip[c] = load_or_zero(in.D, in.D.offset(0, 0, strip.head, strip.channel + c));
    bias[c] = load_or_zero(in.dt_bias, in.dt_bias.offset(0, 0, strip.head, strip.channel + c));
  }

  GK_DEVICE static OwnStates own(const ByState& tile, int t) {
    return *reinterpret_cast<const OwnStates*>(&tile[t][threadIdx.x % kLanes * kOwn]);
  }

  GK_DEVICE void advance(OwnStates& state, const OwnStates& rates, int t, bool starts) const {
    const float size = step[t][threadIdx.x / kLanes], input = size * x[t][threadIdx.x / kLanes];
    const OwnStates own_b = own(b, t);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      state.values[i] = fmaf(two_to_the(size * rates.values[i]), starts ? 0.0f : state.values[i],
                             input * own_b.values[i]);
    }
  }
};

// The next tile's inputs, on their way through registers. `extra` is shaped like x, or absent.
template <int kTokens>
struct InFlight {
  static constexpr int kEach = Patch<kTokens, kChannels>::kEach;

  uint32_t x[kEach], dt[kEach], extra[kEach] = {}, b[kEach / 2], c[kEach / 2];

  GK_DEVICE void fetch(const ScanInputs& in, const Array& extras, const Strip& strip, int64_t token,
                       int64_t end) {
    const auto patch = strip.of_channels<kTokens>(token, end);
    patch.fetch(in.x, x);
    patch.fetch(in.dt, dt);
    if (extras.present()) patch.fetch(extras, extra);
    strip.of_states<kTokens>(strip.b_group, token, end).fetch(in.B, b);
    strip.of_states<kTokens>(strip.c_group, token, end).fetch(in.C, c);
  }

  // `also(t, c, dt)` sees each dt that exists, with its bias.
  template <class Also>
  GK_DEVICE void stash(const ScanInputs& in, const Strip& strip, int64_t token, int64_t end,
                       Staged<kTokens>& tile, Also also) const {
    const auto patch = strip.of_channels<kTokens>(token, end);
    patch.stash(in.x, x, tile.x);
    patch.each(in.dt, [&](int i, int t, int col, bool exists, int64_t) {
      const float biased = exists ? value_of(in.dt.type, dt[i]) + tile.bias[col] : 0.0f;
      tile.step[t][col] = exists ? in.rule.step(biased) : 0.0f;
      if (exists) also(t, col, biased);
    });
    strip.of_states<kTokens>(strip.b_group, token, end).stash(in.B, b, tile.b);
    strip.of_states<kTokens>(strip.c_group, token, end).stash(in.C, c, tile.c);
  }
};

// Sums a result over the slices of states, in `running`, which one slice does not need. Returns
// whether this slice is the last, and `value` therefore whole.
GK_DEVICE bool sum_over_slices(const Array& running, const Strip& strip, int64_t size,
                               int64_t token, int col, float& value) {
  if (!running.present()) return true;
  float& sum = *address_of<float>(
      running, running.offset(strip.batch, token, strip.head, strip.channel + col));
  if (strip.state > 0) value += sum;
  sum = value;
  return strip.state + kSlice >= size;
}

}  // namespace gk::cuda::ssm
