// gk_mhc_pre, gk_mhc_post and their backward passes.
#include "abi/entry.h"
#include "abi/overlap.h"
#include "abi/slices.h"
#include "ops/mhc/problem.h"

namespace gk::api {
namespace {

using namespace mhc;

constexpr int64_t kDefaultRounds = 20, kMostRounds = 1000;

// Of a tensor `[..., 4, N]`, the first of each 4 rows.
View first_rows(View view) {
  const int last = --view.shape.rank;
  view.shape.sizes[last - 1] = view.shape.sizes[last];
  view.strides[last - 1] = view.strides[last];
  return view;
}

// The reverse, for a slice: each of `rows` becomes a token with the 4 rows that it has in `view`.
Matrix tokens_of(const Matrix& rows, const View& view) {
  return {rows.data, rows.type,       rows.rows,      kStreams,
          rows.cols, rows.row_stride, view.stride(1), rows.col_stride};
}

Matrix tokens_of(const Matrix& rows) {
  return {rows.data, rows.type, rows.rows, 1, rows.cols, rows.row_stride, 0, rows.col_stride};
}

Matrix by_stream(const View& fn) {
  const int64_t cols = fn.shape.last() / kStreams;
  return {fn.at(0),     fn.type,     kStreams, kMixes, cols, cols * fn.stride(0),
          fn.stride(1), fn.stride(0)};
}

// Each result lies apart from the inputs and from the other results.
void require_apart(std::initializer_list<const View*> results,
                   std::initializer_list<const View*> inputs) {
  for (auto result = results.begin(); result != results.end(); ++result) {
    if (!(*result)->present()) continue;
    require_writable(**result, inputs);
    for (auto other = results.begin(); other != result; ++other)
      require_writable(**result, {*other});
  }
}

// Reads the streams, and the tensors whose shapes follow from theirs.
class StreamOperation : public Operation {
 protected:
  explicit StreamOperation(const gk_tensor* streams)
      : streams_(reader_.required("streams", streams, kPlainFloats)) {
    if (streams_.shape.last(1) != kStreams) {
      bad_value("streams has shape ", streams_.shape.text(), ", but must be [..., 4, D]");
    }
    first_stream_ = first_rows(streams_);
  }

  View read(const char* name, const gk_tensor* tensor, Types types, const Shape& shape,
            const char* form) {
    const View view = reader_.required(name, tensor, types);
    require_shape(view, shape, form, {&streams_});
    return view;
  }
  View read_like(const char* name, const gk_tensor* tensor, const View& model) {
    const View view = reader_.required(name, tensor, kPlainFloats);
    require_shape(view, model.shape, "the same shape", {&model});
    require_same_type(view, model);
    return view;
  }
  View read_row(const char* name, const gk_tensor* tensor) {
    const View view = read(name, tensor, kPlainFloats, first_stream_.shape, "[..., D]");
    require_same_type(view, streams_);
    return view;
  }
  View read_post(const char* name, const gk_tensor* tensor, Types types) {
    return read(name, tensor, types, first_stream_.shape.with_last(kStreams), "[..., 4]");
  }
  View read_comb(const char* name, const gk_tensor* tensor, Types types) {
    return read(name, tensor, types, streams_.shape.with_last(kStreams), "[..., 4, 4]");
  }
  View read_saved(const gk_tensor* tensor) {
    return read("saved", tensor, DType::f32, first_stream_.shape.with_last(kSaved), "[..., 25]");
  }

  struct Parameters {
    View fn, scale, base;
    Gating gating;
  };

  template <class Args>
  Parameters read_parameters(const Args& args) {
    const Shape joined{kMixes, kStreams * streams_.shape.last()};
    const View fn = read("fn", args.fn, kPlainFloats, joined, "[24, 4 * D]");
    const View scale = read("scale", args.scale, kPlainFloats, {kGroups}, "[3]");
    const View base = read("base", args.base, kPlainFloats, {kMixes}, "[24]");
    if (args.rounds < 0 || args.rounds > kMostRounds) {
      bad_value("rounds is ", args.rounds, ", but must be 1 to ", kMostRounds);
    }
    const int rounds = args.rounds ? args.rounds : kDefaultRounds;
    return {fn, scale, base, {scale.matrix(), base.matrix(), rounds, read_eps("eps", args.eps)}};
  }

  View streams_, first_stream_;
};

class Pre final : public StreamOperation {
 public:
  explicit Pre(const gk_mhc_pre_args& args)
      : StreamOperation(args.streams),
        parameters_(read_parameters(args)),
        norm_eps_(read_eps("norm_eps", args.norm_eps)),
        post_(read_post("post", args.post, DType::f32)),
        comb_(read_comb("comb", args.comb, DType::f32)),
        x_(read_row("x", args.x)),
        saved_(args.saved ? read_saved(args.saved) : View()) {
    require_apart({&post_, &comb_, &x_, &saved_},
                  {&streams_, &parameters_.fn, &parameters_.scale, &parameters_.base});
  }

  void solve(Call& call) const override {
    if (post_.elements == 0) return;
    const View comb = first_rows(comb_);
    const Slices slices({&first_stream_, &post_, &comb, &x_, &saved_}, nullptr);
    slices.for_each(call, [&](int64_t slice) {
      const auto rows = [&](const View& view) { return slices.matrix(view, slice); };
      const PreProblem problem{tokens_of(rows(first_stream_), streams_),
                               by_stream(parameters_.fn),
                               parameters_.gating,
                               norm_eps_,
                               tokens_of(rows(post_)),
                               tokens_of(rows(comb), comb_),
                               tokens_of(rows(x_)),
                               tokens_of(rows(saved_))};
      GK_BACKEND(call, mhc_pre)(problem, call);
    });
  }

 private:
  Parameters parameters_;
  float norm_eps_;
  View post_, comb_, x_, saved_;
};

class Post final : public StreamOperation {
 public:
  explicit Post(const gk_mhc_post_args& args)
      : StreamOperation(args.streams),
        y_(read_row("y", args.y)),
        post_(read_post("post", args.post, kPlainFloats)),
        comb_(read_comb("comb", args.comb, kPlainFloats)),
        out_(read_like("out", args.out, streams_)) {
    require_writable(out_, {&y_, &streams_, &post_, &comb_});
  }

  void solve(Call& call) const override {
    if (out_.elements == 0) return;
    const View comb = first_rows(comb_), out = first_rows(out_);
    const Slices slices({&y_, &first_stream_, &post_, &comb, &out}, nullptr);
    slices.for_each(call, [&](int64_t slice) {
      const auto rows = [&](const View& view) { return slices.matrix(view, slice); };
      const PostProblem problem{tokens_of(rows(y_)), tokens_of(rows(first_stream_), streams_),
                                tokens_of(rows(post_)), tokens_of(rows(comb), comb_),
                                tokens_of(rows(out), out_)};
      GK_BACKEND(call, mhc_post)(problem, call);
    });
  }

 private:
  View y_, post_, comb_, out_;
};

class PreBackward final : public StreamOperation {
 public:
  explicit PreBackward(const gk_mhc_pre_backward_args& args) : StreamOperation(args.streams) {
    require_rank(streams_, 3, "[T, 4, D]");
    const auto [fn, scale, base, gating] = read_parameters(args);
    const View saved = read_saved(args.saved);
    const View grad_post = read_post("grad_post", args.grad_post, DType::f32);
    const View grad_comb = read_comb("grad_comb", args.grad_comb, DType::f32);
    const View grad_x = read_row("grad_x", args.grad_x);
    const View grad_streams = read_like("grad_streams", args.grad_streams, streams_);
    const View grad_fn = read_like("grad_fn", args.grad_fn, fn);
    const View grad_scale = read_like("grad_scale", args.grad_scale, scale);
    const View grad_base = read_like("grad_base", args.grad_base, base);
    require_apart({&grad_streams, &grad_fn, &grad_scale, &grad_base},
                  {&streams_, &fn, &scale, &base, &saved, &grad_post, &grad_comb, &grad_x});
    problem_ = {streams_.matrix(),
                by_stream(fn),
                gating,
                saved.row_per_batch(),
                grad_post.row_per_batch(),
                grad_comb.matrix(),
                grad_x.row_per_batch(),
                grad_streams.matrix(),
                by_stream(grad_fn),
                grad_scale.matrix(),
                grad_base.matrix()};
  }

  void solve(Call& call) const override { GK_BACKEND(call, mhc_pre_backward)(problem_, call); }

 private:
  PreBackwardProblem problem_;
};

class PostBackward final : public StreamOperation {
 public:
  explicit PostBackward(const gk_mhc_post_backward_args& args) : StreamOperation(args.streams) {
    require_rank(streams_, 3, "[T, 4, D]");
    const View y = read_row("y", args.y);
    const View post = read_post("post", args.post, kPlainFloats);
    const View comb = read_comb("comb", args.comb, kPlainFloats);
    const View grad_out = read_like("grad_out", args.grad_out, streams_);
    const View grad_y = read_like("grad_y", args.grad_y, y);
    const View grad_streams = read_like("grad_streams", args.grad_streams, streams_);
    const View grad_post = read_like("grad_post", args.grad_post, post);
    const View grad_comb = read_like("grad_comb", args.grad_comb, comb);
    require_apart({&grad_y, &grad_streams, &grad_post, &grad_comb},
                  {&y, &streams_, &post, &comb, &grad_out});
    problem_ = {y.row_per_batch(),     streams_.matrix(),         post.row_per_batch(),
                comb.matrix(),         grad_out.matrix(),         grad_y.row_per_batch(),
                grad_streams.matrix(), grad_post.row_per_batch(), grad_comb.matrix()};
  }

  void solve(Call& call) const override {
    if (problem_.streams.batches > 0) GK_BACKEND(call, mhc_post_backward)(problem_, call);
  }

 private:
  PostBackwardProblem problem_;
};

}  // namespace
}  // namespace gk::api

GK_DEFINE_ENTRY_POINTS(mhc_pre, gk::api::Pre)
GK_DEFINE_ENTRY_POINTS(mhc_post, gk::api::Post)
GK_DEFINE_ENTRY_POINTS(mhc_pre_backward, gk::api::PreBackward)
GK_DEFINE_ENTRY_POINTS(mhc_post_backward, gk::api::PostBackward)
