// The gated quantiser: the row quantisers, fed by a source that applies the activation.
#include "core/activation.h"
#include "ops/quantize/cuda/computed.cuh"
#include "ops/quantize/cuda/rows.cuh"
#include "ops/quantize/problem.h"

namespace gk::cuda {
namespace {

// Each kind of gate gets a loop of its own, free of the steps that it does not take.
enum class GateKind { swiglu, capped_swiglu, uncapped, general };

GateKind kind_of(const Gate& how) {
  if (is_swiglu(how)) return GateKind::swiglu;
  Gate uncapped = how;
  uncapped.gate_cap = uncapped.up_cap = 0.0f;
  if (how.gate_cap > 0.0f && how.up_cap > 0.0f && is_swiglu(uncapped))
    return GateKind::capped_swiglu;
  return how.gate_cap > 0.0f || how.up_cap > 0.0f ? GateKind::general : GateKind::uncapped;
}

template <class Half>
struct GatedSource {
  static constexpr bool kWhole = Half::kWhole;

  struct Fetched {
    typename Half::Fetched first, second;
    int elements;
  };

  Half first, second;  // gate and up, or twice the matrix in which they alternate
  bool alternating;
  Gate gating;
  GateKind kind;

  GK_DEVICE Fetched fetch(Place at, int down = 0) const {
    Place next = at;
    if (alternating) at.col *= 2, next.col = at.col + kChunk;
    return {first.fetch(at, down), second.fetch(next, down),
            elements_at<kWhole>(first.matrix, at, down)};
  }

  GK_DEVICE Chunk unpack(const Fetched& fetched) const {
    return computed_chunk<kWhole>(fetched.elements, [&] {
      const Chunk both[2] = {first.unpack(fetched.first), second.unpack(fetched.second)};
      Chunk gates = both[0], ups = both[1];
      if (kWhole && alternating) {
#pragma unroll
        for (int i = 0; i < kChunk; ++i) {
          gates.values[i] = both[2 * i / kChunk].values[2 * i % kChunk];
          ups.values[i] = both[2 * i / kChunk].values[2 * i % kChunk + 1];
        }
      }
      return activated(gates, ups);
    });
  }

  GK_DEVICE Chunk activated(const Chunk& gates, const Chunk& ups) const {
    const auto by = [&](const Gate& how) {
      return combined(gates, ups, [&](float gate, float up) { return gated(how, gate, up); });
    };
    if (kind == GateKind::swiglu)
      return combined(gates, ups, [](float gate, float up) { return swiglu(gate, up); });
    if (kind == GateKind::capped_swiglu) {
      return combined(gates, ups, [&](float gate, float up) {
        return soft_cap(gate, gating.gate_cap) * sigmoid(gate) * soft_cap(up, gating.up_cap);
      });
    }
    if (!kWhole || kind == GateKind::general) return by(gating);
    Chunk chunk = {};
    with_activation(gating.activation, [&](Activation known) {
      Gate how = gating;
      how.activation = known;
      how.gate_cap = how.up_cap = 0.0f;
      chunk = by(how);
    });
    return chunk;
  }
};

// The matrix whose even columns are `gate` and whose odd ones are `up`, or an absent one.
Matrix alternation_of(const Matrix& gate, const Matrix& up) {
  const auto distance = reinterpret_cast<intptr_t>(up.data) - reinterpret_cast<intptr_t>(gate.data);
  if (distance != size_of(gate.type) || gate.col_stride != 2 || up.col_stride != 2 ||
      gate.row_stride != up.row_stride || gate.batch_stride != up.batch_stride) {
    return {};
  }
  Matrix both = gate;
  both.cols *= 2;
  both.col_stride = 1;
  return both;
}

template <class Source>
__global__ void __launch_bounds__(kRowBlockWarps * 32) store_plain(const QuantizeParams<Source> p) {
  ptx::admit_successor();
  const Place at = p.tiling.place(blockIdx.x, 0, threadIdx.x * kChunk);
  const ChunkWriter<Source::kWhole> writer(p.target.out.values, at);
  ptx::wait_for_predecessor();
  writer.store(p.source.unpack(p.source.fetch(at)));
}

template <class Source>
void store_rows(const Source& source, const QuantizeTarget& target, const Call& call) {
  const bool is_large = wants_several_chunks(target.out.values, false);
  const unsigned threads = is_large ? kRowBlockWarps * 32 : 64;  // to use more SMs
  const Tiling tiling(target.out.values, 1, threads * kChunk);
  launch_kernel(store_plain<Source>, {tiling.blocks(), threads, is_large ? 0 : kRoomForSuccessor},
                QuantizeParams<Source>{source, target, tiling}, call);
}

}  // namespace

void quantize_gated(const GatedProblem& problem, Call& call) {
  QuantizeTarget target = {problem.out, kAmaxFloor, problem.power_of_two};
  const Matrix& out = target.out.values;
  // A short row with one scale is also one block, for which the kernel is faster.
  if (out.cols <= 128) target.out.scales.col_shift = smaller(target.out.scales.col_shift, 7);

  const Matrix both = alternation_of(problem.gate, problem.up);
  const bool alternating = both.present() && has_whole_chunks(both) && has_whole_chunks(out);
  const Matrix &first = alternating ? both : problem.gate,
               &second = alternating ? both : problem.up;
  with_source(first, has_whole_chunks(second) && has_whole_chunks(out), [&]<class Half>(Half half) {
    const GatedSource<Half> source = {
        half, {second}, alternating, problem.gating, kind_of(problem.gating)};
    if (!target.out.scales.present()) return store_rows(source, target, call);
    // Two chunks of 16-bit pairs keep as many bytes in flight as one of 32-bit pairs.
    if constexpr (std::is_same_v<Half, WholeSource<2>>) {
      if (wants_several_chunks(out, target.out.scales.col_shift == kWholeAxis))
        return quantize_rows<2>(source, target, call);
    }
    quantize_rows<1>(source, target, call);
  });
}

}  // namespace gk::cuda
