// Hopper's scorer: a warpgroup multiplies its 64 keys with wgmma. An SM holds four, so that some
// weigh their sums while the tensor cores serve the others.
#include "ops/indexer/cuda/loop.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

namespace gk::cuda::indexer {
namespace {

template <int kHeads>
class WarpgroupScorer {
 public:
  static constexpr int kRows = 2, kUnitWarps = 4, kHeadStep = kHeads, kBlocksPerSm = 2;
  static constexpr int kRowBytes = kKeyBytes;

  // In swizzled rows. wgmma takes one word of each 16 bytes from a lane, and the lane has loaded
  // 16 neighbouring bytes of its keys, so each half of a head is transposed as 4 x 4 words.
  GK_DEVICE static void store_piece(uint32_t heads, int row, int piece, uint4 values) {
    const uint32_t words[] = {values.x, values.y, values.z, values.w};
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const int vector = (piece / 4 * 4 + word) ^ row % 8;
      ptx::shared_at<uint32_t>(heads + row * kRowBytes + 16 * vector + piece % 4 * 4) = words[word];
    }
  }

  // wgmma reads as the copy engine does.
  GK_DEVICE static void publish_heads() { ptx::order_before_copy_engine(); }

  GK_DEVICE explicit WarpgroupScorer(const Keys<kRows>& keys) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint4 f = keys.fragment(0, step);
      uint32_t* own = keys_ + 4 * step;
      own[0] = f.x, own[1] = f.y, own[2] = f.z, own[3] = f.w;
    }
  }

  GK_DEVICE void add_heads(uint32_t heads, uint32_t weights, float (&sums)[kRows]) {
    const uint32_t location = ptx::location_of(heads);
    float products[kHeads / 2];
    ptx::pin(keys_);
    ptx::begin_products();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint32_t* own = keys_ + 4 * step;
      ptx::multiply_from_registers<DType::e4m3>(products, {own[0], own[1], own[2], own[3]},
                                                ptx::describe_operand(location + 2 * step),
                                                step > 0);
    }
    ptx::commit_products();
    ptx::wait_for_products(0);
    ptx::pin(products);
#pragma unroll
    for (int i = 0; i < kHeads / 16; ++i)
      add_weighted(products + 8 * i, products + 8 * i + 4, weights + 16 * sizeof(float) * i, sums);
  }

 private:
  static constexpr int kSteps = kKeyBytes / 32;

  uint32_t keys_[4 * kSteps];
};

template <int kHeads>
Kernel kernel_for() {
  using Scorer = WarpgroupScorer<kHeads>;
  return {score_keys<Scorer>, kHeads, Scorer::kRowBytes, 2 * kMostHeads, Scorer::kBlocksPerSm};
}

}  // namespace

Kernel warpgroup_kernel(int64_t heads) { return heads <= 32 ? kernel_for<32>() : kernel_for<64>(); }

}  // namespace gk::cuda::indexer
