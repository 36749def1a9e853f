// The warps that walk a block's jobs and load for them. They run ahead of the consumers, from one
// job into the next. Each has its own keys of every stage, and eight lanes take a line.
#pragma once

#include <type_traits>

#include "ops/attention/cuda/pipeline.cuh"

namespace gk::cuda {

template <class T>
class Producer {
 public:
  // A scout runs beside the predecessor, on indices that may still change. It only asks L2 for the
  // first stages, and leaves this code in the cache.
  GK_DEVICE Producer(const DecodeParams& p, int index, bool is_scout)
      : p_(p), member_(p), ring_(p.memory), slot_(p.memory), index_(index), is_scout_(is_scout) {}

  GK_DEVICE void run() {
    Stretch left = p_.cuts ? stretch_of(p_, member_.team) : Stretch{member_.team, 0, INT32_MAX};
    const int end_sequence = p_.cuts ? p_.sequences : member_.team + 1;
    Cut cut = {};
#pragma unroll 1
    while (left.length > 0 && left.sequence < end_sequence) {
      const SequenceWork work(p_, left.sequence);
      if (left.offset < work.cost) take_job(work, left, cut);
      if (is_scout_) return;
      if (left.offset >= work.cost) ++left.sequence, left.offset = 0;
    }
    if (is_scout_) return;
    if (p_.cuts && member_.index == 0 && is_first_thread()) write(cut);
    announce({});
    ptx::wait_for_copies();
  }

 private:
  static constexpr int kOwnKeys = T::kStageKeys / T::kProducers;
  using Bits = std::conditional_t<T::kBytes == 1, uint8_t, uint16_t>;

  GK_DEVICE static uint32_t lane() { return threadIdx.x % 32; }
  GK_DEVICE bool is_first_thread() const { return index_ == 0 && lane() == 0; }

  GK_DEVICE void take_job(const SequenceWork& work, Stretch& left, Cut& cut) {
    const int number = left.offset < work.job_cost ? 0 : left.offset / work.job_cost;
    const int begin = left.offset - number * work.job_cost;
    const int end = begin + smaller(work.job_cost - begin, left.length);
    Rows rows = work.rows;
    rows.first = number * p_.team_rows;
    // This is then the stretch's start. `write` turns the two costs into teams.
    if (begin > 0) cut = {rows, begin, work.job_cost - begin}, share_ = left.length;
    left.length -= end - begin, left.offset += end - begin;

    const auto key_at = [&](int cost) {
      return work.first_key + larger(cost - kSetUpTiles, 0) * kTileKeys;
    };
    Job job = {BlockRows(p_, member_, rows), work.first_position, key_at(begin), 0, -1, begin == 0};
    if (job.rows.count <= 0) return;
    const int last_position = work.first_position + job.rows.token(p_, job.rows.count - 1);
    job.end_key = smaller(key_at(end), smaller(last_position + 1, p_.capacity));
    if (end - begin < work.job_cost)
      job.part_row = p_.part_row(member_.team, begin == 0, member_.index, 0);
    if (is_scout_)
      job.end_key = smaller(job.end_key, job.first_key + p_.memory.stages * T::kStageKeys);

    const Matrix& table = p_.problem.sequences.page_table;
    const int64_t first_entry = left.sequence * table.row_stride;
    const int own = index_ * kOwnKeys + lane() % kOwnKeys;
    const auto page_of = [&](int key) {
      return FetchedIndex(table, first_entry + p_.by_page_size.quotient(key) * table.col_stride,
                          key < job.end_key);
    };
    FetchedIndex next = page_of(job.first_key + own);
    int first = job.first_key;
#pragma unroll 1
    do {
      if (first < job.end_key) {
        const FetchedIndex page = next;
        next = page_of(first + T::kStageKeys + own);
        const bool exists = first + own < job.end_key && page.is_below(p_.pages);
        const uint32_t slot = p_.by_page_size.remainder(first + own);
        is_scout_ ? prefetch(page.low, slot, exists) : load_stage(page.low, slot, exists);
      }
      if (first == job.first_key && !is_scout_) announce(job);  // keys take longer than queries
      first += T::kStageKeys;
    } while (first < job.end_key);
  }

  GK_DEVICE void write(Cut cut) const {
    if (cut.parts > 0) {
      const int before = ceil_div(cut.first_team, share_);
      cut.first_team = member_.team - before;
      cut.parts = before + ceil_div(cut.parts, share_);
    }
    p_.cuts[member_.team] = cut;
  }

  GK_DEVICE const char* row_of(const CacheRows& cache, uint32_t page, uint32_t slot,
                               int byte) const {
    return cache.data + member_.kv_head * cache.head_stride + byte +
           uint64_t{page} * cache.page_stride + uint64_t{slot} * cache.slot_stride;
  }

  GK_DEVICE void prefetch(uint32_t page, uint32_t slot, bool exists) const {
    if (!exists || !p_.has_whole_vectors || lane() >= kOwnKeys) return;
#pragma unroll
    for (int byte = 0; byte < T::kSize * T::kBytes; byte += 64) {
      ptx::prefetch_to_l2_if(row_of(p_.keys, page, slot, byte), byte < p_.keys.bytes);
      if (!T::kLatent)
        ptx::prefetch_to_l2_if(row_of(p_.values, page, slot, byte), byte < p_.values.bytes);
    }
  }

  // This lane's piece of each line, from `from` on. What a row lacks becomes zeros, and so does a
  // row that is not `wanted`: it may hold NaN.
  template <int kRowBytes>
  GK_DEVICE static void copy_pieces(uint32_t to, int line_stride, const char* from, int bytes,
                                    bool wanted, uint64_t policy) {
    const int own = lane() % 8 * 16;
#pragma unroll
    for (int line = 0; line < kRowBytes; line += kLineBytes) {
      if (line + kLineBytes > kRowBytes && line + own >= kRowBytes) continue;
      ptx::stream_vector_or_zeros(to + line / kLineBytes * line_stride, from + line,
                                  !wanted || line + own >= bytes, policy);
    }
  }

  // Likewise for any strides. `to` and `from` are those of the row.
  template <class Element>
  GK_DEVICE static void copy_elements(uint32_t to, int line_stride, const char* from,
                                      int64_t stride, int bytes, bool wanted) {
#pragma unroll 1
    for (uint32_t col = lane() % 8; col < T::kSize; col += 8) {
      const uint32_t byte = col * sizeof(Element);
      const uint32_t place =
          byte / kLineBytes * line_stride + swizzled(to / kLineBytes, byte % kLineBytes);
      ptx::shared_at<Element>(to + place) =
          wanted && byte < bytes ? *reinterpret_cast<const Element*>(from + col * stride) : 0;
    }
  }

  template <bool kWhole>
  GK_DEVICE void copy_key(int place, uint32_t page, uint32_t slot, bool wanted) const {
    const uint32_t row = ring_.operands() + (index_ * kOwnKeys + place) * kLineBytes;
    const auto copy = [&](const CacheRows& cache, uint32_t to) {
      if constexpr (kWhole) {
        const int own = lane() % 8 * 16;
        copy_pieces<T::kSize * T::kBytes>(to + swizzled(place, own), T::kLineStride,
                                          row_of(cache, page, slot, own), cache.bytes, wanted,
                                          policy_);
      } else {
        copy_elements<Bits>(to, T::kLineStride, row_of(cache, page, slot, 0), cache.col_stride,
                            cache.bytes, wanted);
      }
    };
    copy(p_.keys, row);
    if constexpr (!T::kLatent) copy(p_.values, row + T::kValueOffset);
  }

  // Each lane says where one of the warp's keys lies.
  GK_DEVICE void load_stage(uint32_t page, uint32_t slot, bool exists) {
    const uint32_t mask = __ballot_sync(kAllLanes, exists);
    if (!exists) page = 0;
    const auto copy_four = [&](auto whole, int first) {
      const int place = first + lane() / 8;
      copy_key<whole>(place, __shfl_sync(kAllLanes, page, place),
                      __shfl_sync(kAllLanes, slot, place), mask >> place & 1);
    };
    ring_.wait_until_empty();
    if (!p_.has_whole_vectors) {
#pragma unroll 1
      for (int first = 0; first < kOwnKeys; first += 4) copy_four(std::false_type{}, first);
    } else if (mask != 0 || T::kUsesWgmma) {  // a single warp skips a tile without keys
#pragma unroll
      for (int first = 0; first < kOwnKeys; first += 4) copy_four(std::true_type{}, first);
    }
    using Mask = std::conditional_t<kOwnKeys == 16, uint16_t, uint32_t>;
    if (lane() == 0) ptx::shared_at<Mask>(ring_.scales() + index_ * sizeof(Mask)) = mask;
    publish(ring_);
  }

  GK_DEVICE void announce(const Job& job) {
    const Matrix& q = p_.problem.q.first;
    const int line_stride = p_.block_rows * kLineBytes, own = lane() % 8 * 16;
    slot_.wait_until_empty();
#pragma unroll 1
    for (int row = 4 * index_ + lane() / 8; row < p_.block_rows && job.rows.count > 0;
         row += 4 * T::kProducers) {
      const bool wanted = row < job.rows.count;
      const char* from = static_cast<const char*>(q.data) +
                         2 * job.rows.offset_in(p_.problem.q, p_, wanted ? row : 0);
      const uint32_t to = slot_.operands() + row * kLineBytes;
      if (p_.has_whole_vectors) {
        copy_pieces<2 * T::kSize>(to + swizzled(row, own), line_stride, from + own, 2 * q.cols,
                                  wanted, ptx::evict_normal_policy());
      } else {
        copy_elements<uint16_t>(to, line_stride, from, 2 * q.col_stride, 2 * q.cols, wanted);
      }
    }
    if (is_first_thread()) slot_.job() = job;
    publish(slot_);
  }

  template <class Slot>
  GK_DEVICE static void publish(Slot& slot) {
    ptx::arrive_after_copies(slot.filled());
    __syncwarp();
    if (lane() == 0) ptx::arrive(slot.filled());  // for the ordinary stores
    slot.advance();
  }

  const DecodeParams& p_;
  const Member member_;
  KeyRing<T> ring_;
  JobSlot slot_;
  const int index_;
  const bool is_scout_;
  const uint64_t policy_ = p_.reads_once ? ptx::evict_first_policy() : ptx::evict_normal_policy();
  int share_ = 1;
};

}  // namespace gk::cuda
