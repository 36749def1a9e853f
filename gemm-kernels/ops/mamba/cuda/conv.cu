// The causal convolution: a kernel for each of the two layouts that models use, one for any other,
// and the update of a state.
#include "ops/mamba/cuda/filter.cuh"

namespace gk::cuda::ssm {
namespace {

constexpr int kThreads = 128, kWarps = kThreads / 32;
constexpr int kWarpSpan = 32 * kChunk;  // elements in one load of a warp
constexpr int kRowsInFlight = 8, kSpansInFlight = 4;

using Packed = PackedChunk<2>;

struct Params : Conv {
  Tiling tiling;
  int run;              // tokens for each warp, where channels are neighbours
  bool channels_first;  // whether neighbouring threads of the general kernel take channels
};

GK_DEVICE Packed* packed_at(const Array& array, int64_t offset) {
  return reinterpret_cast<Packed*>(address_of<uint16_t>(array, offset));
}

// A thread slides the windows of eight channels along a run of tokens.
template <DType kType>
__global__ void __launch_bounds__(kThreads, 3) convolve_channel_chunks(const Params p) {
  __shared__ Filter shared_filters[kChunk][32];
  ptx::wait_for_predecessor();
  const ConvInputs& in = p.in;
  const int lane = threadIdx.x % 32;
  const Place tile = p.tiling.place(blockIdx.x, threadIdx.x / 32 * p.run, 0);
  const int64_t batch = tile.batch, first = tile.row, channel = tile.col + lane * kChunk;
  for (int i = threadIdx.x; i < kWarpSpan && tile.col + i < in.channels; i += kThreads) {
    shared_filters[i % kChunk][i / kChunk] = Filter(in, tile.col + i);
  }
  const uint32_t starts = starts_from(in.seq_idx, batch, first, in.tokens);
  __syncthreads();
  if (first >= in.tokens || channel >= in.channels) return;

  Filter filters[kChunk];
  Window windows[kChunk];
#pragma unroll
  for (int c = 0; c < kChunk; ++c) filters[c] = shared_filters[c][lane];
  const int reach = in.reach(batch, first);
  const int64_t source = in.x.offset(batch, channel, first), pitch = in.x.strides[2];
  const int64_t target = p.out.offset(batch, channel, first);
  Array initial = in.initial;  // with the channels last
  initial.in_chunks = false, initial.strides[3] = initial.strides[1];
#pragma unroll
  for (int back = kHistory; back > 0; --back) {
    Chunk before = {};
    if (back <= reach && first > 0) before = packed_at(in.x, source - back * pitch)->unpack(kType);
    if (back <= reach && first == 0) {
      before = load_chunk(initial, initial.offset(batch, channel, in.width - 1 - back), kChunk);
    }
#pragma unroll
    for (int c = 0; c < kChunk; ++c) windows[c].push(before.values[c]);
  }

  const int count = smaller<int64_t>(p.run, in.tokens - first);
  for (int done = 0; done < count; done += kRowsInFlight) {
    Packed rows[kRowsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      if (done + i < count) rows[i] = *packed_at(in.x, source + (done + i) * pitch);
    }
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      Chunk chunk = rows[i].unpack(kType);
#pragma unroll
      for (int c = 0; c < kChunk; ++c) {
        if (starts >> (done + i) & 1) windows[c] = {};
        windows[c].push(chunk.values[c]);
        chunk.values[c] = filters[c].result(in, windows[c].values);
      }
      if (done + i < count) {
        store_packed(address_of<uint16_t>(p.out, target + (done + i) * p.out.strides[2]),
                     Packed::pack(kType, chunk));
      }
    }
  }
}

// A warp takes one channel, and a thread eight tokens at a time. There is no `seq_idx`.
template <DType kType>
__global__ void __launch_bounds__(kThreads) convolve_token_chunks(const Params p) {
  ptx::wait_for_predecessor();
  const ConvInputs& in = p.in;
  const Place at = p.tiling.place(blockIdx.x, threadIdx.x / 32, threadIdx.x % 32 * kChunk);
  if (at.row >= in.channels) return;
  const int64_t source = in.x.offset(at.batch, at.row), target = p.out.offset(at.batch, at.row);
  Packed own[kSpansInFlight] = {};
  uint2 before[kSpansInFlight] = {};
#pragma unroll
  for (int i = 0; i < kSpansInFlight; ++i) {
    const int64_t token = at.col + i * kWarpSpan;
    if (token >= in.tokens) continue;
    own[i] = *packed_at(in.x, source + token);
    if (token > 0) before[i] = reinterpret_cast<uint2*>(packed_at(in.x, source + token))[-1];
  }
  const Filter filter(in, at.row);
#pragma unroll
  for (int i = 0; i < kSpansInFlight; ++i) {
    const int64_t token = at.col + i * kWarpSpan;
    if (token >= in.tokens) continue;
    const Chunk earlier = Packed{{before[i].x, before[i].y}}.unpack(kType);
    Window window{{earlier.values[0], earlier.values[1], earlier.values[2], earlier.values[3]}};
    if (i == 0 && token == 0) window.lead_up_to(in, at.batch, at.row, 0, in.width - 1);
    Chunk chunk = own[i].unpack(kType);
#pragma unroll
    for (float& value : chunk.values) {
      window.push(value);
      value = filter.result(in, window.values);
    }
    store_packed(address_of<uint16_t>(p.out, target + token), Packed::pack(kType, chunk));
  }
}

__global__ void __launch_bounds__(kThreads) convolve_elements(const Params p) {
  ptx::wait_for_predecessor();
  const ConvInputs& in = p.in;
  const Place at = p.tiling.place(blockIdx.x, 0, threadIdx.x);
  const int64_t channel = p.channels_first ? at.col : at.row;
  const int64_t token = p.channels_first ? at.row : at.col;
  if (channel >= in.channels || token >= in.tokens) return;
  Window window;
  window.lead_up_to(in, at.batch, channel, token, in.reach(at.batch, token));
  window.push(load_token(in, at.batch, channel, token));
  store(p.out, p.out.offset(at.batch, channel, token),
        Filter(in, channel).result(in, window.values));
}

__global__ void __launch_bounds__(kThreads) keep_last_tokens(const Params p) {
  ptx::wait_for_predecessor();
  const ConvInputs& in = p.in;
  const Place at = p.tiling.place(blockIdx.x, 0, threadIdx.x);
  if (at.col >= in.channels) return;
  const int back = in.width - 2 - at.row;
  const bool is_kept = back <= in.reach(at.batch, in.tokens - 1);
  store(p.final, p.final.offset(at.batch, at.col, at.row),
        is_kept ? load_token(in, at.batch, at.col, in.tokens - 1 - back) : 0.0f);
}

struct UpdateParams : ConvUpdate {
  Tiling tiling;
};

__global__ void __launch_bounds__(kThreads) update_tokens(const UpdateParams p) {
  ptx::wait_for_predecessor();
  ptx::admit_successor();
  const ConvInputs& in = p.in;
  const Place at = p.tiling.place(blockIdx.x, 0, threadIdx.x);
  const int64_t batch = at.batch, channel = at.col, length = p.length;
  if (channel >= in.channels) return;
  const int64_t slot = p.slots.of(batch);
  if (slot < 0) {
    for (int64_t t = 0; t < in.tokens; ++t) store(p.out, p.out.offset(batch, channel, t), 0.0f);
    return;
  }
  const Filter filter(in, channel);
  const auto kept = [&](int64_t place) { return p.state.offset(slot, channel, place); };
  int64_t oldest = p.oldest(batch);
  Window window;
#pragma unroll
  for (int back = kHistory; back > 0; --back) {
    const int64_t place = oldest - back + (oldest < back ? length : 0);
    window.push(back <= length ? load(p.state, kept(place)) : 0.0f);
  }
  const bool is_ring = p.positions.present();
  if (!is_ring && length <= kMostTaps && in.tokens == 1) {  // the window then holds all that stays
    window.push(load_token(in, batch, channel, 0));
    store(p.out, p.out.offset(batch, channel), filter.result(in, window.values));
#pragma unroll
    for (int k = 0; k < kMostTaps; ++k) {
      if (k + length >= kMostTaps) store(p.state, kept(k + length - kMostTaps), window.values[k]);
    }
    return;
  }
#pragma unroll 1
  for (int64_t i = in.tokens; !is_ring && i < length; ++i) {
    store(p.state, kept(i - in.tokens), load(p.state, kept(i)));
  }
#pragma unroll 1
  for (int64_t t = 0; t < in.tokens; ++t) {
    window.push(load_token(in, batch, channel, t));
    store(p.out, p.out.offset(batch, channel, t), filter.result(in, window.values));
    const int64_t place = is_ring ? oldest : length - in.tokens + t;
    if (place >= 0) store(p.state, kept(place), window.values[kHistory]);
    if (++oldest == length) oldest = 0;
  }
}

void convolve(Params p, const Call& call) {
  const ConvInputs& in = p.in;
  const auto has_chunks = [&](int axis, int64_t size) {
    return in.x.type != DType::f32 && in.x.has_chunks_along(axis, size) &&
           p.out.has_chunks_along(axis, size);
  };
  const bool is_bf16 = in.x.type == DType::bf16;
  auto kernel = convolve_elements;
  if (has_chunks(1, in.channels)) {
    // Longer runs read fewer tokens twice, but need enough blocks to fill the GPU.
    const auto with_run = [&] {
      return Tiling(in.batch, in.tokens, in.channels, kWarps * p.run, kWarpSpan);
    };
    p.run = 32;
    const uint32_t enough = 8 * device_facts(call.device).sms;
    while (p.run > kRowsInFlight && with_run().blocks() < enough) p.run /= 2;
    p.tiling = with_run();
    kernel = is_bf16 ? convolve_channel_chunks<DType::bf16> : convolve_channel_chunks<DType::f16>;
  } else if (has_chunks(2, in.tokens) && !in.seq_idx.present()) {
    p.tiling = Tiling(in.batch, in.channels, in.tokens, kWarps, kSpansInFlight * kWarpSpan);
    kernel = is_bf16 ? convolve_token_chunks<DType::bf16> : convolve_token_chunks<DType::f16>;
  } else {
    p.channels_first = in.tokens == 1 || p.out.strides[1] == 1;
    p.tiling = p.channels_first ? Tiling(in.batch, in.tokens, in.channels, 1, kThreads)
                                : Tiling(in.batch, in.channels, in.tokens, 1, kThreads);
  }
  launch_kernel(kernel, {p.tiling.blocks(), kThreads}, p, call);
}

}  // namespace
}  // namespace gk::cuda::ssm

namespace gk::cuda {

using namespace ssm;

void causal_conv(const Conv& problem, Call& call) {
  Params p{problem, {}, 0, false};
  if (p.out.present()) convolve(p, call);
  if (!p.final.present()) return;
  p.tiling = Tiling(p.in.batch, p.in.width - 1, p.in.channels, 1, kThreads);
  launch_kernel(keep_last_tokens, {p.tiling.blocks(), kThreads}, p, call);
}

void causal_conv_update(const ConvUpdate& problem, Call& call) {
  if (!problem.out.present()) return;
  const UpdateParams p{problem, Tiling(problem.in.batch, 1, problem.in.channels, 1, kThreads)};
  launch_kernel(update_tokens, {p.tiling.blocks(), kThreads}, p, call);
}

}  // namespace gk::cuda
