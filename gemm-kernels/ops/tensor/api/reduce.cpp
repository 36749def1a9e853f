// gk_reduce and gk_scan.
#include <cmath>

#include "ops/tensor/api/frame.h"

namespace gk::api::toolkit {
namespace {

static_assert(int(Task::sum) == GK_REDUCE_SUM && int(Task::logsumexp) == GK_REDUCE_LOGSUMEXP);

Task read_task(gk_reduction op) {
  if (op < GK_REDUCE_SUM || op > GK_REDUCE_LOGSUMEXP) {
    bad_value("op is ", op, ", but must be a GK_REDUCE_ constant, 1 to ", int{GK_REDUCE_LOGSUMEXP});
  }
  return Task(op);
}

Types input_types(Task task) { return task >= Task::mean ? kReals : kComputable; }

Types result_types(Task task, DType type) {
  if (task == Task::any || task == Task::all) return DType::boolean;
  if (task == Task::argmax || task == Task::argmin) return DType::i64;
  return task <= Task::prod && !kReals.has(type) ? DType::i64 : beside(type);
}

Task norm_of_order(double order) {
  if (std::isinf(order)) return order > 0 ? Task::largest_magnitude : Task::least_magnitude;
  return order == 0   ? Task::nonzeros
         : order == 1 ? Task::norm1
         : order == 2 ? Task::norm2
                      : Task::norm;
}

class Reduce final : public Operation {
 public:
  explicit Reduce(const gk_reduce_args& args) {
    const Task task = read_task(args.op);
    const View x = reader_.required("input", args.x, input_types(task));
    const View out = reader_.required("out", args.out, result_types(task, x.type));
    const Axes axes = read_axes(args.axes, x);
    const bool is_norm = task == Task::norm;
    const double parameter = args.parameter ? *args.parameter : is_norm ? 2 : 1;
    if (std::isnan(parameter)) {
      bad_value(is_norm ? "the order p" : "correction", " is NaN, but must be a number");
    }
    const bool finds_place = task == Task::argmax || task == Task::argmin;
    Frame frame(x.shape);
    frame.with(0, x).with(finds_place ? kSecond : kFirst, for_each_line(out, x, axes));
    if (finds_place) frame.with_positions(axes);
    require_writable(out, {&x});
    problem_ = frame.lines({is_norm ? norm_of_order(parameter) : task, 0, parameter}, axes);

    const bool picks = (task >= Task::amax && task <= Task::argmin) ||
                       (is_norm && (parameter < 0 || std::isinf(parameter)));
    if (picks && problem_.settings.length == 0) {
      bad_value("input has shape ", x.shape.text(),
                ", but this reduction has no result for an empty axis; give it an element or more");
    }
  }

  void solve(Call& call) const override {
    if (problem_.kept.count() > 0) GK_BACKEND(call, reduce_lines)(problem_, call);
  }

 private:
  LineProblem problem_;
};

class Scan final : public Operation {
 public:
  explicit Scan(const gk_scan_args& args) {
    Task task = read_task(args.op);
    if (task > Task::amin && task != Task::logsumexp) {
      bad_value("op is ", args.op,
                ", but a scan takes GK_REDUCE_SUM, PROD, AMAX, AMIN or LOGSUMEXP");
    }
    const View x = reader_.required("input", args.x, input_types(task));
    const View out = reader_.required("out", args.out, result_types(task, x.type));
    const View indices = reader_.optional("indices", args.indices, DType::i64);
    const Axes axes = Axes{1} << read_axis(args.axis, x);
    if (task == Task::amax || task == Task::amin) {
      task = task == Task::amax ? Task::last_argmax : Task::last_argmin;
    } else if (indices.present()) {
      bad_value("indices is set, but must be NULL unless op is GK_REDUCE_AMAX or AMIN");
    }
    require_like(out, x);
    require_like(indices, x);
    require_writable_in_place(out, {&x});
    require_writable(indices, {&x, &out});
    Frame frame(x.shape);
    frame.with(0, x).with(kOut, out).with(kSecond, indices).with_positions(axes);
    problem_ = frame.lines({task}, axes);
    is_empty_ = x.elements == 0;
  }

  void solve(Call& call) const override {
    if (!is_empty_) GK_BACKEND(call, scan_lines)(problem_, call);
  }

 private:
  LineProblem problem_;
  bool is_empty_;
};

}  // namespace
}  // namespace gk::api::toolkit

GK_DEFINE_ENTRY_POINTS(reduce, gk::api::toolkit::Reduce)
GK_DEFINE_ENTRY_POINTS(scan, gk::api::toolkit::Scan)
