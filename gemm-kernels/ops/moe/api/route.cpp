// gk_route.
#include "abi/entry.h"
#include "abi/overlap.h"
#include "abi/sized_struct.h"
#include "abi/slices.h"
#include "ops/moe/problem.h"

namespace gk::api {
namespace {

// The GPU kernel's limits. They hold on the CPU too, so that code tested there runs everywhere.
constexpr int64_t kMostExperts = 1024, kMostChoices = 32;

RouteProblem::Scoring read_scoring(gk_scoring scoring) {
  switch (scoring) {
    case GK_SOFTMAX:
      return RouteProblem::Scoring::softmax;
    case GK_SIGMOID:
      return RouteProblem::Scoring::sigmoid;
    case GK_SQRT_SOFTPLUS:
      return RouteProblem::Scoring::sqrt_softplus;
    case GK_RAW_LOGITS:
      return RouteProblem::Scoring::none;
    default:
      bad_value("scoring is ", scoring,
                ", but must be GK_SOFTMAX, GK_SIGMOID, GK_SQRT_SOFTPLUS or GK_RAW_LOGITS");
  }
}

bool ranks_groups_by_max(gk_group_score score) {
  if (score == GK_GROUP_TOP_TWO || score == GK_GROUP_MAX) return score == GK_GROUP_MAX;
  bad_value("group_score is ", score, ", but must be GK_GROUP_TOP_TWO or GK_GROUP_MAX");
}

void require_possible_choice(int64_t experts, int64_t top_k, int num_groups, int top_groups) {
  if (experts < 1 || experts > kMostExperts) {
    bad_value("logits has ", experts, " experts, but must have 1 to ", kMostExperts);
  }
  if (num_groups < 1 || experts % num_groups != 0) {
    bad_value("num_groups is ", num_groups, ", but must divide the ", experts, " experts");
  }
  if (top_groups < 1 || top_groups > num_groups) {
    bad_value("top_groups is ", top_groups, ", but must be 1 to num_groups, which is ", num_groups);
  }
  const int64_t eligible = experts / num_groups * top_groups;
  if (top_k < 1 || top_k > smaller(eligible, kMostChoices)) {
    bad_value("top_k is ", top_k, ", but must be 1 to ", smaller(eligible, kMostChoices), ": the ",
              "limit is ", kMostChoices, ", and there are ", eligible, " experts to choose from");
  }
}

class Route final : public Operation {
 public:
  explicit Route(const gk_route_args& args)
      : logits_(reader_.required("logits", args.logits, kPlainFloats)),
        ids_(reader_.required("expert_ids", args.expert_ids, DType::i32)),
        weights_(reader_.required("expert_weights", args.expert_weights, DType::f32)) {
    require_unused(args.reserved);
    const View bias = reader_.optional("bias", args.bias, kPlainFloats);
    require_rows(logits_, "[..., E]");
    require_rows(ids_, "[..., top_k]");
    shared_.bias = bias.matrix();
    shared_.scoring = read_scoring(args.scoring);
    shared_.num_groups = args.num_groups == 0 ? 1 : args.num_groups;
    shared_.top_groups = args.top_groups == 0 ? 1 : args.top_groups;
    shared_.groups_by_max = ranks_groups_by_max(args.group_score);
    shared_.normalize = args.no_normalize == 0;
    shared_.scale = args.scale ? *args.scale : 1.0f;

    const int64_t experts = logits_.shape.last(), top_k = ids_.shape.last();
    require_possible_choice(experts, top_k, shared_.num_groups, shared_.top_groups);
    require_shape(bias, {experts}, "[E]", {&logits_});
    require_shape(ids_, logits_.shape.with_last(top_k), "[..., top_k]", {&logits_});
    require_shape(weights_, ids_.shape, "[..., top_k]", {&ids_});
    require_writable(ids_, {&logits_, &bias});
    require_writable(weights_, {&logits_, &bias, &ids_});
  }

  void solve(Call& call) const override {
    if (ids_.elements == 0) return;
    const Slices slices({&logits_, &ids_, &weights_}, nullptr);
    slices.for_each(call, [&](int64_t slice) {
      RouteProblem problem = shared_;
      problem.logits = slices.matrix(logits_, slice);
      problem.ids = slices.matrix(ids_, slice);
      problem.weights = slices.matrix(weights_, slice);
      GK_BACKEND(call, route)(problem, call);
    });
  }

 private:
  View logits_, ids_, weights_;
  RouteProblem shared_;  // what all slices have in common
};

}  // namespace
}  // namespace gk::api

GK_DEFINE_ENTRY_POINTS(route, gk::api::Route)
