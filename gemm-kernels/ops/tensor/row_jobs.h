// Softmax, the norms and their gradients, as jobs in the sense of reducers.h.
#pragma once

#include "ops/tensor/reducers.h"

namespace gk::tensor {

// Inputs: x.
template <class T>
struct Softmax : LogSumExp<T> {
  static constexpr int kMapInputs = 1;

  GK_HOST_DEVICE Summary<T> conclude(typename LogSumExp<T>::State state) const {
    const T sum = std::fabs(state.largest) == kHighest<T> ? T(NAN) : state.sum;
    return {.first = state.largest,
            .factor = this->task == Task::softmax ? 1 / sum : std::log(sum)};
  }

  GK_HOST_DEVICE T map(const Summary<T>& line, const T* in) const {
    const T below = in[0] - line.first;
    return this->task == Task::softmax ? quick_exp(below) * line.factor : below - line.factor;
  }
};

// Inputs: y and its gradient.
template <class T>
struct SoftmaxBackward : Job<T> {
  static constexpr int kInputs = 2, kMapInputs = 2;
  using State = T;

  GK_HOST_DEVICE bool is_log() const { return this->task == Task::log_softmax_backward; }
  GK_HOST_DEVICE T start() const { return 0; }
  GK_HOST_DEVICE T merge(T a, T b) const { return a + b; }

  template <class Visit>
  GK_HOST_DEVICE void with_step(Visit visit) const {
    visit([this](T& sum, const T* in, int64_t)
              GK_INLINE { sum += in[1] * (is_log() ? T(1) : in[0]); });
  }

  GK_HOST_DEVICE Summary<T> conclude(T sum) const { return {sum}; }

  GK_HOST_DEVICE T map(const Summary<T>& line, const T* in) const {
    return is_log() ? in[1] - quick_exp(in[0]) * line.first : in[0] * (in[1] - line.first);
  }
};

// Inputs: x, weight and bias. A line's results are its mean and variance.
template <class T>
struct Normalize : Moments<T> {
  static constexpr int kMapInputs = 3;
  static constexpr bool kMayBeGiven = true;

  GK_HOST_DEVICE Summary<T> of_statistics(T mean, T variance) const {
    return {
        .first = mean, .second = variance, .factor = 1 / std::sqrt(variance + T(this->parameter))};
  }

  GK_HOST_DEVICE Summary<T> conclude(typename Moments<T>::State state) const {
    return of_statistics(state.mean, state.squares / T(this->length));
  }

  GK_HOST_DEVICE T map(const Summary<T>& line, const T* in) const {
    return (in[0] - line.first) * line.factor * in[1] + in[2];
  }
};

// Inputs: x, weight and the result's gradient. It finds the statistics again in the same pass, and
// writes them as Normalize does.
template <class T>
struct NormalizeBackward : Normalize<T> {
  static constexpr int kInputs = 3;

  // Beside x's moments, those of g = weight * gradient.
  struct State {
    typename Moments<T>::State x;
    T mean, products;  // of g, and of x's deviations with g's
  };

  GK_HOST_DEVICE State start() const { return {}; }

  GK_HOST_DEVICE State merge(State a, State b) const {
    const T share = Moments<T>::share_of_second(a.x, b.x), gap = b.mean - a.mean;
    return {Moments<T>::merge(a.x, b.x), a.mean + gap * share,
            a.products + b.products + (b.x.mean - a.x.mean) * (gap * (a.x.count * share))};
  }

  template <class Visit>
  GK_HOST_DEVICE void with_step(Visit visit) const {
    visit([this](State& state, const T* in, int64_t) GK_INLINE {
      const T g = in[1] * in[2], gap = in[0] - state.x.mean;
      state.mean += (g - state.mean) * Moments<T>::take_in(state.x, in[0], this->centered);
      state.products += gap * (g - state.mean);
    });
  }

  GK_HOST_DEVICE Summary<T> conclude(State state) const {
    Summary<T> line = Normalize<T>::conclude(state.x);
    line.shift = state.mean;
    line.slope = state.products / T(this->length) * line.factor * line.factor;
    return line;
  }

  GK_HOST_DEVICE T map(const Summary<T>& line, const T* in) const {
    const T by_statistics = this->given ? T(0) : line.shift + (in[0] - line.first) * line.slope;
    return (in[1] * in[2] - by_statistics) * line.factor;
  }
};

// Inputs: x, the result's gradient, mean and variance. A line holds the elements that share a
// weight, and its results are the gradients of that weight and of its bias.
template <class T>
struct AffineBackward : Job<T> {
  static constexpr int kInputs = 4;

  struct State {
    T of_weight, of_bias;
  };

  GK_HOST_DEVICE State start() const { return {}; }
  GK_HOST_DEVICE State merge(State a, State b) const {
    return {a.of_weight + b.of_weight, a.of_bias + b.of_bias};
  }

  template <class Visit>
  GK_HOST_DEVICE void with_step(Visit visit) const {
    visit([eps = T(this->parameter)](State& state, const T* in, int64_t) GK_INLINE {
      state.of_weight += in[1] * (in[0] - in[2]) * quick_reciprocal(std::sqrt(in[3] + eps));
      state.of_bias += in[1];
    });
  }

  GK_HOST_DEVICE Summary<T> conclude(State state) const { return {state.of_weight, state.of_bias}; }
};

template <class T, class Visit>
void with_row_job(const LineSettings& settings, Visit visit) {
  if (settings.task <= Task::log_softmax) return visit(job_of<Softmax<T>>(settings));
  if (settings.task < Task::normalize) return visit(job_of<SoftmaxBackward<T>>(settings));
  if (settings.task == Task::normalize) return visit(job_of<Normalize<T>>(settings));
  if (settings.task == Task::affine_backward) return visit(job_of<AffineBackward<T>>(settings));
  visit(job_of<NormalizeBackward<T>>(settings));
}

}  // namespace gk::tensor
