// gk_sample and gk_verify_draft.
#include "abi/entry.h"
#include "abi/overlap.h"
#include "ops/sampling/problem.h"

namespace gk::api {
namespace {

void require_words(const View& view) {
  if (view.shape.last() >= 1 && view.shape.last() <= kMostWords) return;
  bad_value(view.name, " has ", view.shape.last(), " words, but must have 1 to ", kMostWords);
}

Filter read_filter(const gk_sample_args& args) {
  const Filter filter{args.temperature ? *args.temperature : 1.0f, args.top_k,
                      args.top_p ? *args.top_p : 1.0f, args.min_p};
  if (!(filter.temperature >= 0)) {
    bad_value("temperature is ", filter.temperature, ", but must be 0 or more");
  }
  if (filter.top_k < 0)
    bad_value("top_k is ", filter.top_k, ", but must be positive, or 0 for all");
  for (const auto& [name, value] : {std::pair{"top_p", filter.top_p}, {"min_p", filter.min_p}}) {
    if (!(value >= 0 && value <= 1)) bad_value(name, " is ", value, ", but must be 0 to 1");
  }
  return filter;
}

class Sample final : public Operation {
 public:
  explicit Sample(const gk_sample_args& args) {
    const View logits = reader_.required("logits", args.logits, kPlainFloats);
    const View random = reader_.required("random", args.random, DType::i64);
    const View ids = reader_.required("ids", args.ids, DType::i64);
    const View temperatures = reader_.optional("temperature", args.row_temperature, kPlainFloats);
    const View top_ks = reader_.optional("top_k", args.row_top_k, kIndexTypes);
    const View top_ps = reader_.optional("top_p", args.row_top_p, kPlainFloats);
    const View min_ps = reader_.optional("min_p", args.row_min_p, kPlainFloats);
    require_unused(args.reserved);
    if (logits.shape.rank != 1) require_rank(logits, 2, "[B, V] or [V]");
    require_words(logits);
    const Shape rows = logits.shape.rank == 1 ? Shape() : Shape{logits.shape.last(1)};
    require_shape(random, rows, "[B]", {&logits});
    require_shape(ids, rows, "[B]", {&logits});
    require_writable(ids, {&logits, &random, &temperatures, &top_ks, &top_ps, &min_ps});
    const auto for_each_row = [&](const View& setting) {
      return one_or_each(setting, rows, "one number, or [B]", logits);
    };
    problem_ = {logits.matrix(),
                random.matrix(),
                ids.matrix(),
                read_filter(args),
                for_each_row(temperatures),
                for_each_row(top_ks),
                for_each_row(top_ps),
                for_each_row(min_ps)};
  }

  void solve(Call& call) const override {
    if (problem_.logits.rows > 0) GK_BACKEND(call, sample)(problem_, call);
  }

 private:
  SampleProblem problem_;
};

class VerifyDraft final : public Operation {
 public:
  explicit VerifyDraft(const gk_verify_draft_args& args) {
    const View draft_ids = reader_.required("draft_ids", args.draft_ids, kIndexTypes);
    const View draft = reader_.required("draft_probs", args.draft_probs, kPlainFloats);
    const View target = reader_.required("target_probs", args.target_probs, kPlainFloats);
    const View random = reader_.required("random", args.random, DType::i64);
    const View ids = reader_.required("ids", args.ids, DType::i64);
    const View accepted = reader_.required("accepted", args.accepted, DType::i64);
    require_rank(draft_ids, 2, "[B, n]");
    require_rank(target, 3, "[B, n + 1, V]");
    require_words(target);
    const int64_t batch = draft_ids.shape.last(1), count = draft_ids.shape.last();
    const int64_t words = target.shape.last();
    require_shape(target, {batch, count + 1, words}, "[B, n + 1, V]", {&draft_ids});
    require_shape(draft, {batch, count, words}, "[B, n, V]", {&draft_ids, &target});
    require_shape(random, {batch, count + 1}, "[B, n + 1]", {&draft_ids});
    require_shape(ids, random.shape, "[B, n + 1]", {&draft_ids});
    require_shape(accepted, {batch}, "[B]", {&draft_ids});
    require_writable(ids, {&draft_ids, &draft, &target, &random});
    require_writable(accepted, {&draft_ids, &draft, &target, &random, &ids});
    problem_ = {draft_ids.matrix(), draft.matrix(), target.matrix(),
                random.matrix(),    ids.matrix(),   accepted.matrix()};
  }

  void solve(Call& call) const override {
    if (problem_.ids.rows > 0) GK_BACKEND(call, verify_draft)(problem_, call);
  }

 private:
  VerifyProblem problem_;
};

}  // namespace
}  // namespace gk::api

GK_DEFINE_ENTRY_POINTS(sample, gk::api::Sample)
GK_DEFINE_ENTRY_POINTS(verify_draft, gk::api::VerifyDraft)
