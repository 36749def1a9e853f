// The gated activation as a pass of its own, for where the first product cannot apply it.
#include "core/activation.h"
#include "device/copy.h"
#include "ops/moe/cuda/steps.h"
#include "ops/moe/problem.h"
#include "ops/quantize/cuda/rescale.cuh"
#include "ops/quantize/cuda/rows.cuh"
#include "ops/quantize/cuda/scaled_rows.cuh"
#include "ops/quantize/problem.h"

namespace gk::cuda {
namespace {

// The rows are padded, so a last partial chunk is read and written whole.
struct GatedSource {
  static constexpr bool kWhole = true;
  using Floats = PackedChunk<4>;

  struct Fetched {
    float gate[kChunk], up[kChunk];
    int count;
  };

  Matrix gate, up;
  Gate gating;
  bool up_is_aligned;

  GK_DEVICE Fetched fetch(Place at, int down = 0) const {
    Fetched fetched = {};
    if (down >= rows_from(gate, at)) return fetched;
    fetched.count = smaller<int64_t>(gate.cols - at.col, kChunk);
    if (gate.col_stride == 2) {
      const Floats* first = Floats::at(gate, {at.batch, at.row, 2 * at.col}, down);
      const Floats pairs[2] = {first[0], first[1]};
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        fetched.gate[i] = __uint_as_float(pairs[2 * i / kChunk].words[2 * i % kChunk]);
        fetched.up[i] = __uint_as_float(pairs[2 * i / kChunk].words[2 * i % kChunk + 1]);
      }
      return fetched;
    }
    const Floats gates = *Floats::at(gate, at, down);
    const Floats ups = up_is_aligned ? *Floats::at(up, at, down) : singly(at, down, fetched.count);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      fetched.gate[i] = __uint_as_float(gates.words[i]);
      fetched.up[i] = __uint_as_float(ups.words[i]);
    }
    return fetched;
  }

  GK_DEVICE Floats singly(Place at, int down, int count) const {
    const auto* first = static_cast<const uint32_t*>(up.data) + up.offset(0, at.row + down, at.col);
    Floats ups;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) ups.words[i] = i < count ? first[i] : 0;
    return ups;
  }

  GK_DEVICE Chunk unpack(const Fetched& fetched) const {
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      chunk.values[i] = i < fetched.count ? gated(gating, fetched.gate[i], fetched.up[i]) : 0.0f;
    }
    return chunk;
  }
};

struct IntoFp16 {
  GK_DEVICE float operator()(uint32_t amax_bits) const { return fp16_scale_for(amax_bits); }
};

}  // namespace

void narrow_to_fp16(const Matrix& wide, const Operand& out, const Call& call) {
  if (has_whole_chunks(wide)) return scale_rows(WholeSource<4>{wide}, IntoFp16{}, out, call);
  scale_rows(StridedSource{wide}, IntoFp16{}, out, call);
}

void apply_gate(const Gate& gating, const GateInputs& inputs, const Operand& out, Call& call) {
  const GatedSource source = {inputs.gate, inputs.up, gating, has_aligned_rows(inputs.up, 16)};
  if (out.values.type == DType::f16) return scale_rows(source, IntoFp16{}, out, call);
  if (!is_quantized(out.values.type))
    return rescale<1>(source, Rescale::multiply, {}, out.values, call);
  if (out.scales.col_shift > 0) return quantize_rows<1>(source, {out}, call);
  const Matrix wide = take_matrix(DType::f32, 1, out.values.rows, out.values.cols, call);
  rescale<1>(source, Rescale::multiply, {}, wide, call);
  quantize({wide, out}, call);
}

}  // namespace gk::cuda
