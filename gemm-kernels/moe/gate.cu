// The gated activation as a pass of its own, for blocks that the first product cannot quantise.
#include "core/activation.h"
#include "moe/steps.h"
#include "quantize/rescale.cuh"
#include "quantize/rows.cuh"

namespace gk::cuda {
namespace {

// The rows are padded, so a last partial chunk is read and written whole.
struct GatedSource {
  static constexpr bool kWhole = true;

  struct Fetched {
    PackedChunk<4> gate, up;
    int count;
  };

  WholeSource<4> gate, up;
  Gate gating;

  GK_DEVICE Fetched fetch(Place at, int down = 0) const {
    const bool exists = down < rows_from(gate.matrix, at);
    const int count = exists ? smaller<int64_t>(gate.matrix.cols - at.col, kChunk) : 0;
    return {gate.fetch(at, down), up.fetch(at, down), count};
  }

  GK_DEVICE Chunk unpack(const Fetched& fetched) const {
    const Chunk gates = gate.unpack(fetched.gate), ups = up.unpack(fetched.up);
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      chunk.values[i] = i < fetched.count ? gated(gating, gates.values[i], ups.values[i]) : 0.0f;
    }
    return chunk;
  }
};

}  // namespace

void apply_gate(const Gate& gating, const Matrix& gate, const Matrix& up, const Operand& out,
                const Call& call) {
  const GatedSource source = {{gate}, {up}, gating};
  if (is_fp8(out.values.type)) {
    quantize_rows<1>(source, {out}, call);
  } else {
    rescale<1>(source, Rescale::multiply, {}, out.values, call);
  }
}

}  // namespace gk::cuda
