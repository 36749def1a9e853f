// The checked calls of attention over a paged cache.
#pragma once

#include <cmath>

#include "core/call.h"
#include "core/matrix.h"

namespace gk {

// [outer, inner, heads, size]. The first two are a batch and its tokens, or pages and their slots.
struct Tokens {
  Matrix first;  // [inner, heads, size]
  int64_t outer = 1, outer_stride = 0;

  GK_HOST_DEVICE bool present() const { return first.present(); }
  GK_HOST_DEVICE int64_t count() const { return outer * first.batches; }
  GK_HOST_DEVICE int64_t heads() const { return first.rows; }
  GK_HOST_DEVICE int64_t size() const { return first.cols; }

  // In elements, from `first.data`.
  GK_HOST_DEVICE int64_t offset(int64_t at_outer, int64_t inner, int64_t head) const {
    return at_outer * outer_stride + first.offset(inner, head, 0);
  }
  GK_HOST_DEVICE int64_t offset(int64_t token, int64_t head) const {
    return offset(token / first.batches, token % first.batches, head);
  }
  // As [1, 1, size].
  GK_HOST_DEVICE Matrix head_at(int64_t place) const {
    void* data = static_cast<char*>(first.data) + place * size_of(first.type);
    return {data, first.type, 1, 1, first.cols, 0, 0, first.col_stride};
  }
  GK_HOST_DEVICE Matrix head_of(int64_t token, int64_t head, int64_t shift = 0) const {
    return head_at(offset(token, head) + shift);
  }
};

// Where a call's new tokens stand. The indices come from the device, and may be wrong.
struct Sequences {
  Matrix page_table;        // [1, B, P]
  Matrix lengths;           // [1, 1, B], the new tokens included
  Matrix starts;            // [1, 1, B + 1], if the tokens are packed
  int64_t tokens_each = 0;  // of each sequence, or if they are packed, of all
  int64_t pages = 0, page_size = 0;

  struct Standing {
    int64_t sequence = 0;
    int64_t position = -1;  // negative for a token that is in no sequence
  };

  GK_HOST_DEVICE int64_t capacity() const { return page_table.cols * page_size; }

  // `token` counts within `outer`, which is 0 if the tokens are packed.
  GK_HOST_DEVICE Standing standing_of(int64_t outer, int64_t token) const {
    int64_t sequence = outer, end = tokens_each;
    if (starts.present()) {
      for (int64_t last = lengths.cols; sequence < last;) {  // the first that ends after the token
        const int64_t middle = (sequence + last) / 2;
        if (index(starts, 0, middle + 1) > token) {
          last = middle;
        } else {
          sequence = middle + 1;
        }
      }
      if (sequence == lengths.cols || token < index(starts, 0, sequence)) return {};
      end = index(starts, 0, sequence + 1);
    }
    return {sequence, index(lengths, 0, sequence) - (end - token)};
  }
  GK_HOST_DEVICE Standing standing_of(int64_t token) const {
    return standing_of(token / tokens_each, token % tokens_each);
  }

  struct Slot {
    int64_t page = -1, place = 0;  // the page is negative if none holds the position
  };

  GK_HOST_DEVICE Slot find_slot(int64_t sequence, int64_t position) const {
    if (position < 0 || position >= capacity()) return {};
    const int64_t entry = position / page_size, page = index(page_table, sequence, entry);
    return {page < pages ? page : -1, position - entry * page_size};
  }
  // As one of the cache's tokens, or -1.
  GK_HOST_DEVICE int64_t slot_of(int64_t sequence, int64_t position) const {
    const auto [page, place] = find_slot(sequence, position);
    return page < 0 ? -1 : page * page_size + place;
  }

  // So that no difference of two overflows.
  GK_HOST_DEVICE static int64_t bounded(int64_t value) {
    return smaller(larger<int64_t>(value, -1), int64_t{1} << 60);
  }

 private:
  GK_HOST_DEVICE static int64_t index(const Matrix& indices, int64_t row, int64_t col) {
    return bounded(load_index(indices, row, col));
  }
};

struct Cache {
  Tokens values;  // [pages, page size, KV heads, size]
  Matrix scales;  // [1, 1, KV heads], optional; its stride may be 0

  // Before its rounding. FP8 saturates, so an infinity becomes NaN rather than a finite value.
  GK_HOST_DEVICE float stored(float value, float scale) const {
    return (is_fp8(values.first.type) ? std::fma(value, 0.0f, value) : value) / scale;
  }
};

struct PagedAttentionProblem {
  Tokens q, out;
  Tokens lse;  // of size 1, f32, optional
  Cache k, v;
  Sequences sequences;
  Matrix sinks;  // [1, 1, heads], optional
  float scale = 1.0f, softcap = 0.0f;
  int64_t window = 0;  // how many keys a token sees, its own included; 0 for all

  struct Range {
    int64_t first, end;
  };

  GK_HOST_DEVICE Range seen_from(int64_t position) const {
    const int64_t end = larger<int64_t>(position + 1, 0);
    const int64_t first = window > 0 && window < end ? end - window : 0;
    return {smaller(first, sequences.capacity()), smaller(end, sequences.capacity())};
  }
  GK_HOST_DEVICE int64_t kv_head(int64_t head) const {
    return head / (q.heads() / k.values.heads());
  }
};

struct AppendProblem {
  Tokens k, v;  // `v` may be absent, and then so is its cache
  Cache k_cache, v_cache;
  Sequences sequences;
};

// Turns pairs of a head's first columns: neighbours, or else one from each half of them.
struct Rotation {
  Matrix cos, sin;   // [1, positions, pairs]; absent for no rotation
  Tokens positions;  // of one head of size 1, optional
  bool interleaved = false;

  // A token at any other position gets NaN.
  GK_HOST_DEVICE bool has(int64_t position) const { return position >= 0 && position < cos.rows; }
};

// Each head of `q` and of `append.k` is normed and rotated. Either may be absent. Without
// `rotation.positions`, a token's position is that in the cache, or else its index.
struct RopeProblem {
  Tokens q, out;
  AppendProblem append;
  Rotation rotation;
  Matrix norm_weights[3];  // [1, 1, size] for q and for k, each optional; v never has one
  float eps = 0.0f, weight_offset = 0.0f;

  const Tokens& tokens() const { return q.present() ? q : append.k; }
  int64_t heads() const { return q.heads() + append.k.heads() + append.v.heads(); }
};

struct MergeProblem {
  int64_t parts = 0;
  Tokens outputs, lses;  // of the first part
  int64_t output_stride = 0, lse_stride = 0;
  Tokens out, lse;  // the latter is optional
};

namespace cpu {
void paged_attention(const PagedAttentionProblem& problem, Call& call);
void rope(const RopeProblem& problem, Call& call);
void merge_attention(const MergeProblem& problem, Call& call);
}  // namespace cpu

namespace cuda {
void paged_attention(const PagedAttentionProblem& problem, Call& call);
void rope(const RopeProblem& problem, Call& call);
void merge_attention(const MergeProblem& problem, Call& call);
}  // namespace cuda

}  // namespace gk
