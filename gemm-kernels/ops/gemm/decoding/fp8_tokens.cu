#include "device/copy.h"
#include "ops/gemm/decoding/fp8_tokens.h"
#include "ops/gemm/fp8_blocks.h"
#include "ops/quantize/cuda/rows.cuh"

namespace gk::decoding {
namespace {

// Within a block, the run of four columns 4u + q comes from the run 8q + u.
struct ReorderedSource {
  static constexpr bool kWhole = true;
  using Fetched = cuda::PackedChunk<2>;

  Matrix matrix;

  GK_DEVICE uint2 four(cuda::Place at, int run) const {
    const int64_t col = at.col / kFp8Block * kFp8Block + run % 4 * 32 + run / 4 * 4;
    if (col >= matrix.cols || at.row >= matrix.rows) return {};
    const auto* first =
        static_cast<const uint16_t*>(matrix.data) + matrix.offset(at.batch, at.row, 0);
    const uint64_t bits = *reinterpret_cast<const uint64_t*>(first + col) &
                          ~uint64_t{0} >> 16 * larger<int64_t>(col + 4 - matrix.cols, 0);
    return {uint32_t(bits), uint32_t(bits >> 32)};
  }

  GK_DEVICE Fetched fetch(cuda::Place at, int down = 0) const {
    at.row += down;
    const int run = uint32_t(at.col) % kFp8Block / 4;
    const uint2 first = four(at, run), second = four(at, run + 1);
    return {first.x, first.y, second.x, second.y};
  }

  GK_DEVICE cuda::Chunk unpack(const Fetched& fetched) const { return fetched.unpack(matrix.type); }
};

}  // namespace

Operand cast_tokens(const Matrix& tokens, Call& call) {
  const Matrix codes = cuda::take_matrix(DType::e4m3, tokens.batches, tokens.rows,
                                         round_up<int64_t>(tokens.cols, kFp8Block), call);
  void* scales = call.take(tokens.batches * tokens.rows * sizeof(float));
  const Operand cast = {codes, {scales, DType::f32, 0, kWholeAxis, tokens.rows, 1, 0}};
  const auto quantize = cuda::wants_several_chunks(tokens, true)
                            ? cuda::quantize_rows<4, ReorderedSource>
                            : cuda::quantize_rows<1, ReorderedSource>;
  quantize({tokens}, {cast}, call);
  return cast;
}

}  // namespace gk::decoding
