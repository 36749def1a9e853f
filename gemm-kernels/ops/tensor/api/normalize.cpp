// gk_softmax, gk_normalize, and their gradients.
#include <cmath>

#include "ops/tensor/api/frame.h"

namespace gk::api::toolkit {
namespace {

void run_lines(const LineProblem& problem, Call& call) {
  const bool writes = problem.settings.length > 0 || problem.slots[kFirst].present() ||
                      problem.slots[kSecond].present();
  if (writes && problem.kept.count() > 0) GK_BACKEND(call, normalize_lines)(problem, call);
}

class OverLines : public Operation {
 public:
  void solve(Call& call) const override { run_lines(problem_, call); }

 protected:
  ~OverLines() = default;

  LineProblem problem_;
};

class Softmax final : public OverLines {
 public:
  explicit Softmax(const gk_softmax_args& args) {
    const View x = reader_.required("input", args.x, kReals);
    const View out = reader_.required("out", args.out, beside(x.type));
    const Axes axes = Axes{1} << read_axis(args.axis, x);
    require_like(out, x);
    require_writable_in_place(out, {&x});
    const Task task = args.logarithm ? Task::log_softmax : Task::softmax;
    problem_ = Frame(x.shape).with(0, x).with(kOut, out).lines({task}, axes);
  }
};

class SoftmaxBackward final : public OverLines {
 public:
  explicit SoftmaxBackward(const gk_softmax_backward_args& args) {
    const View y = reader_.required("y", args.y, kReals);
    const View grad_y = reader_.required("grad_y", args.grad_y, beside(y.type));
    const View grad_x = reader_.required("grad_x", args.grad_x, beside(y.type));
    const Axes axes = Axes{1} << read_axis(args.axis, y);
    require_like(grad_y, y);
    require_like(grad_x, y);
    require_writable_in_place(grad_x, {&y, &grad_y});
    const Task task = args.logarithm ? Task::log_softmax_backward : Task::softmax_backward;
    problem_ = Frame(y.shape).with(0, y).with(1, grad_y).with(kOut, grad_x).lines({task}, axes);
  }
};

LineSettings norm_settings(Task task, const double* eps, bool rms, bool given) {
  if (eps && (!std::isfinite(*eps) || *eps < 0)) {
    bad_value("eps is ", *eps, ", but must be finite and not negative");
  }
  if (rms && given) bad_value("rms is set, but must be 0 where the statistics are given");
  return {task, 0, eps ? *eps : 1e-5, !rms, given};
}

struct Statistics {
  View mean, variance;

  Statistics() = default;
  template <class Args>
  Statistics(Reader& reader, const Args& args, const View& x, bool given) {
    const auto read = [&](const char* name, const gk_tensor* tensor) {
      if (!given && tensor == nullptr) return View();
      return for_each_line(reader.required(name, tensor, beside(x.type)), x, args.axes);
    };
    mean = read("mean", args.mean);
    variance = read("variance", args.variance);
  }
};

class Normalize final : public OverLines {
 public:
  explicit Normalize(const gk_normalize_args& args) {
    const View x = reader_.required("input", args.x, kReals);
    const View out = reader_.required("out", args.out, beside(x.type));
    const View weight = reader_.optional("weight", args.weight, beside(x.type));
    const View bias = reader_.optional("bias", args.bias, beside(x.type));
    const Axes axes = read_axes(args.axes, x);
    const auto [mean, variance] = Statistics(reader_, args, x, args.given);
    require_unused(args.reserved);
    require_like(out, x);
    require_broadcast(weight, x);
    require_broadcast(bias, x);
    require_writable_in_place(out, {&x});
    require_writable(out, {&weight, &bias, &mean, &variance});
    if (!args.given) {
      require_writable(mean, {&x, &weight, &bias});
      require_writable(variance, {&x, &weight, &bias, &mean});
    }
    Frame frame(x.shape);
    frame.with(0, x).with(1, weight, 1).with(2, bias).with(kOut, out);
    frame.with(kFirst, mean).with(kSecond, variance);
    problem_ = frame.lines(norm_settings(Task::normalize, args.eps, args.rms, args.given), axes);
  }
};

// One pass over the lines gives x's gradient and the statistics. A second, across them, gives the
// gradients of weight and bias.
class NormalizeBackward final : public Operation {
 public:
  explicit NormalizeBackward(const gk_normalize_backward_args& args) {
    x_ = reader_.required("input", args.x, kReals);
    const Types types = beside(x_.type);
    grad_out_ = reader_.required("grad_out", args.grad_out, types);
    grad_x_ = reader_.optional("grad_x", args.grad_x, types);
    weight_ = reader_.optional("weight", args.weight, types);
    grad_weight_ = reader_.optional("grad_weight", args.grad_weight, types);
    grad_bias_ = reader_.optional("grad_bias", args.grad_bias, types);
    axes_ = read_axes(args.axes, x_);
    const bool given = args.mean || args.variance;
    given_ = Statistics(reader_, args, x_, given);
    settings_ = norm_settings(Task::normalize_backward, args.eps, args.rms, given);
    require_like(grad_out_, x_);
    require_like(grad_x_, x_);
    for (const View* view : {&weight_, &grad_weight_, &grad_bias_}) require_broadcast(*view, x_);
    if (grad_weight_.present()) require_like(grad_bias_, grad_weight_);
    for (const View* result : {&grad_x_, &grad_weight_, &grad_bias_}) {
      require_writable(*result, {&x_, &grad_out_, &weight_, &given_.mean, &given_.variance});
    }
    require_writable(grad_weight_, {&grad_x_});
    require_writable(grad_bias_, {&grad_x_, &grad_weight_});
  }

  void solve(Call& call) const override {
    Statistics statistics = given_;
    const bool finds_statistics = grad_weight_.present() && !settings_.given;
    if (finds_statistics) {
      statistics.mean = scratch_for_each_line(call);
      statistics.variance = scratch_for_each_line(call);
    }
    if (grad_x_.present() || finds_statistics) {
      Frame frame(x_.shape);
      frame.with(0, x_).with(1, weight_, 1).with(2, grad_out_).with(kOut, grad_x_);
      frame.with(kFirst, statistics.mean).with(kSecond, statistics.variance);
      run_lines(frame.lines(settings_, axes_), call);
    }
    const View& parameter = grad_weight_.present() ? grad_weight_ : grad_bias_;
    if (!parameter.present()) return;
    Axes shared = 0;
    for (int axis = 0; axis < x_.shape.rank; ++axis) {
      if (parameter.shape.last(x_.shape.rank - 1 - axis) == 1) shared |= Axes{1} << axis;
    }
    Frame frame(x_.shape);
    frame.with(0, x_).with(1, grad_out_).with(2, statistics.mean).with(3, statistics.variance, 1);
    frame.with(kFirst, grad_weight_).with(kSecond, grad_bias_);
    run_lines(frame.lines({Task::affine_backward, 0, settings_.parameter}, shared), call);
  }

 private:
  View scratch_for_each_line(Call& call) const {
    View view;
    view.type = x_.type == DType::f64 ? DType::f64 : DType::f32;
    view.shape = x_.shape;
    view.elements = 1;
    for (int axis = x_.shape.rank - 1; axis >= 0; --axis) {
      if (has_axis(axes_, axis)) view.shape.sizes[axis] = 1;
      view.strides[axis] = view.shape.sizes[axis] == 1 ? 0 : view.elements;
      view.elements *= view.shape.sizes[axis];
    }
    view.address = reinterpret_cast<uintptr_t>(call.take(view.elements * size_of(view.type)));
    return view;
  }

  View x_, grad_out_, grad_x_, weight_, grad_weight_, grad_bias_;
  Statistics given_;
  LineSettings settings_;
  Axes axes_;
};

}  // namespace
}  // namespace gk::api::toolkit

GK_DEFINE_ENTRY_POINTS(softmax, gk::api::toolkit::Softmax)
GK_DEFINE_ENTRY_POINTS(softmax_backward, gk::api::toolkit::SoftmaxBackward)
GK_DEFINE_ENTRY_POINTS(normalize, gk::api::toolkit::Normalize)
GK_DEFINE_ENTRY_POINTS(normalize_backward, gk::api::toolkit::NormalizeBackward)
