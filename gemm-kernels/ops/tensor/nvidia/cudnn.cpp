// Convolution and pooling, through cuDNN's calls for one operation each.
#include <memory>
#include <optional>
#include <span>

#include "ops/tensor/nvidia/imports.h"

namespace gk::cuda {
namespace {

using namespace tensor;

constexpr int kFloat = 0;                  // CUDNN_DATA_FLOAT
constexpr int kDouble = 1;                 // CUDNN_DATA_DOUBLE
constexpr int kHalf = 2;                   // CUDNN_DATA_HALF
constexpr int kBfloat16 = 9;               // CUDNN_DATA_BFLOAT16
constexpr int kChannelsFirst = 0;          // CUDNN_TENSOR_NCHW
constexpr int kChannelsLast = 1;           // CUDNN_TENSOR_NHWC
constexpr int kCrossCorrelation = 1;       // CUDNN_CROSS_CORRELATION
constexpr int kUsualMath = 0;              // CUDNN_DEFAULT_MATH
constexpr int kTensorCores = 1;            // CUDNN_TENSOR_OP_MATH
constexpr int kNoTensorCores = 3;          // CUDNN_FMA_MATH
constexpr int kRepeatable = 1;             // CUDNN_DETERMINISTIC
constexpr int kKeepNan = 1;                // CUDNN_PROPAGATE_NAN
constexpr int kMax = 0;                    // CUDNN_POOLING_MAX
constexpr int kAverage = 1;                // CUDNN_POOLING_AVERAGE_COUNT_INCLUDE_PADDING
constexpr int kAverageWithoutPadding = 2;  // CUDNN_POOLING_AVERAGE_COUNT_EXCLUDE_PADDING

constexpr size_t kUsualWorkspaceBytes = size_t{1} << 30;

struct Suggestion {
  int algo, status;
  float time;
  size_t memory;
  int determinism, mathType, reserved[3];
};

// Each direction takes its two inputs, then the convolution, and then its result.
using Suggest = int(Handle, Handle, Handle, Handle, Handle, int, int*, Suggestion*);
using Measure = int(Handle, Handle, Handle, Handle, Handle, int, size_t*);
using Run = int(Handle, const void*, Handle, const void*, Handle, const void*, Handle, int, void*,
                size_t, const void*, Handle, void*);

struct Api {
  SharedLibrary file{"cuDNN", "libcudnn.so.9", "convolution and pooling"};
  GK_IMPORT(cudnnCreate, int(Handle*));
  GK_IMPORT(cudnnSetStream, int(Handle, Handle));
  GK_IMPORT(cudnnCreateTensorDescriptor, int(Handle*));
  GK_IMPORT(cudnnSetTensorNdDescriptor, int(Handle, int, int, const int*, const int*));
  GK_IMPORT(cudnnDestroyTensorDescriptor, int(Handle));
  GK_IMPORT(cudnnCreateFilterDescriptor, int(Handle*));
  GK_IMPORT(cudnnSetFilterNdDescriptor, int(Handle, int, int, int, const int*));
  GK_IMPORT(cudnnDestroyFilterDescriptor, int(Handle));
  GK_IMPORT(cudnnCreateConvolutionDescriptor, int(Handle*));
  GK_IMPORT(cudnnSetConvolutionNdDescriptor,
            int(Handle, int, const int*, const int*, const int*, int, int));
  GK_IMPORT(cudnnSetConvolutionGroupCount, int(Handle, int));
  GK_IMPORT(cudnnSetConvolutionMathType, int(Handle, int));
  GK_IMPORT(cudnnDestroyConvolutionDescriptor, int(Handle));
  GK_IMPORT(cudnnGetConvolutionForwardAlgorithm_v7, Suggest);
  GK_IMPORT(cudnnGetConvolutionBackwardDataAlgorithm_v7, Suggest);
  GK_IMPORT(cudnnGetConvolutionBackwardFilterAlgorithm_v7, Suggest);
  GK_IMPORT(cudnnGetConvolutionForwardWorkspaceSize, Measure);
  GK_IMPORT(cudnnGetConvolutionBackwardDataWorkspaceSize, Measure);
  GK_IMPORT(cudnnGetConvolutionBackwardFilterWorkspaceSize, Measure);
  GK_IMPORT(cudnnConvolutionForward, Run);
  GK_IMPORT(cudnnConvolutionBackwardData, Run);
  GK_IMPORT(cudnnConvolutionBackwardFilter, Run);
  GK_IMPORT(cudnnCreatePoolingDescriptor, int(Handle*));
  GK_IMPORT(cudnnSetPoolingNdDescriptor,
            int(Handle, int, int, int, const int*, const int*, const int*));
  GK_IMPORT(cudnnDestroyPoolingDescriptor, int(Handle));
  GK_IMPORT(cudnnPoolingForward,
            int(Handle, Handle, const void*, Handle, const void*, const void*, Handle, void*));
};

void check(int status, const char* doing) { check_status("cuDNN", status, doing); }

using Descriptor = std::unique_ptr<void, int (*)(Handle)>;

Descriptor make(int (*create)(Handle*), int (*destroy)(Handle)) {
  Handle made;
  check(create(&made), "making a descriptor");
  return {made, destroy};
}

int code_of(DType type) {
  if (type == DType::f64) return kDouble;
  return type == DType::f32 ? kFloat : type == DType::f16 ? kHalf : kBfloat16;
}

template <int kValue>
const void* factor(DType type) {
  static constexpr float kSingle = kValue;
  static constexpr double kWide = kValue;
  return type == DType::f64 ? static_cast<const void*>(&kWide) : &kSingle;
}

struct Direction {
  Suggest* suggest;
  Measure* measure;
  Run* run;
  int first, second;  // the inputs, each as a gk_convolution_result
};

// Kept for each convolution, which spares later calls the descriptors and the choice.
struct Plan {
  Descriptor tensors[3];  // by gk_convolution_result
  Descriptor convolution;
  int algorithm;
  size_t workspace_bytes;
};

class Library final : public Cudnn {
 public:
  void convolve(const Convolution& p, void* x, void* weight, void* y, Call& call) const override {
    const auto handle = handle_for(call);
    const Lease<Convolution, Plan, kMostPlans> lease(call, p, [&] { return plan_for(p, *handle); });
    const Plan& plan = *lease;
    void* workspace = call.take(plan.workspace_bytes);
    if (call.dry_run) return;
    check(api_.cudnnSetStream(*handle, call.stream), "taking the stream");
    const Direction& way = directions_[p.result];
    void* const data[] = {y, x, weight};
    check(way.run(*handle, factor<1>(p.type), plan.tensors[way.first].get(), data[way.first],
                  plan.tensors[way.second].get(), data[way.second], plan.convolution.get(),
                  plan.algorithm, workspace, plan.workspace_bytes, factor<0>(p.type),
                  plan.tensors[p.result].get(), data[p.result]),
          "convolving");
  }

  void pool(const Pooling& p, const void* x, void* y, Call& call) const override {
    const auto handle = handle_for(call);
    const Descriptor from = images(p, p.x), to = images(p, p.y);
    const Descriptor pooling =
        make(api_.cudnnCreatePoolingDescriptor, api_.cudnnDestroyPoolingDescriptor);
    constexpr int kModes[] = {kMax, kAverage, kAverageWithoutPadding};
    const Windows& windows = p.windows;
    check(api_.cudnnSetPoolingNdDescriptor(pooling.get(), kModes[p.kind], kKeepNan, windows.axes,
                                           windows.size.data(), windows.padding.data(),
                                           windows.stride.data()),
          "describing the pooling");
    if (call.dry_run) return;
    check(api_.cudnnSetStream(*handle, call.stream), "taking the stream");
    check(api_.cudnnPoolingForward(*handle, pooling.get(), factor<1>(p.type), from.get(), x,
                                   factor<0>(p.type), to.get(), y),
          "pooling");
  }

 private:
  // For any stream, so that a graph's capture finds the one that its warm-up made.
  Lease<const Cudnn*, Handle> handle_for(const Call& call) const {
    return {call, this, [&] {
              Handle handle;
              check(api_.cudnnCreate(&handle), "starting");
              return handle;
            }};
  }

  template <class Problem>
  Descriptor images(const Problem& p, const ImageSizes& sizes) const {
    const int rank = 2 + p.windows.axes;
    ImageSizes strides;
    int stride = p.channels_last ? sizes[1] : 1;
    for (int axis = rank - 1; axis > 1; --axis) strides[axis] = stride, stride *= sizes[axis];
    strides[1] = p.channels_last ? 1 : stride;
    strides[0] = p.channels_last ? stride : stride * sizes[1];
    Descriptor made = make(api_.cudnnCreateTensorDescriptor, api_.cudnnDestroyTensorDescriptor);
    check(api_.cudnnSetTensorNdDescriptor(made.get(), code_of(p.type), rank, sizes.data(),
                                          strides.data()),
          "describing a tensor");
    return made;
  }

  Descriptor filters(const Convolution& p) const {
    Descriptor made = make(api_.cudnnCreateFilterDescriptor, api_.cudnnDestroyFilterDescriptor);
    check(api_.cudnnSetFilterNdDescriptor(made.get(), code_of(p.type),
                                          p.channels_last ? kChannelsLast : kChannelsFirst,
                                          2 + p.windows.axes, p.weight.data()),
          "describing the weight");
    return made;
  }

  Descriptor convolution(const Convolution& p) const {
    Descriptor made =
        make(api_.cudnnCreateConvolutionDescriptor, api_.cudnnDestroyConvolutionDescriptor);
    const Windows& windows = p.windows;
    const char* doing = "describing the convolution";
    check(api_.cudnnSetConvolutionNdDescriptor(
              made.get(), windows.axes, windows.padding.data(), windows.stride.data(),
              windows.dilation.data(), kCrossCorrelation, p.type == DType::f64 ? kDouble : kFloat),
          doing);
    check(api_.cudnnSetConvolutionGroupCount(made.get(), p.groups), doing);
    return made;
  }

  // cuDNN's first repeatable suggestion with a usual workspace, or else that with the least.
  Plan plan_for(const Convolution& p, Handle handle) const {
    Descriptor y = images(p, p.y), x = images(p, p.x), weight = filters(p), how = convolution(p);
    const Handle tensors[] = {y.get(), x.get(), weight.get()};
    const Direction& way = directions_[p.result];
    const auto ask = [&](auto* function, auto... more) {
      return function(handle, tensors[way.first], tensors[way.second], how.get(), tensors[p.result],
                      more...);
    };
    const auto use_math = [&](int math) {
      check(api_.cudnnSetConvolutionMathType(how.get(), math), "choosing the arithmetic");
    };
    // A suggestion is an algorithm with its own arithmetic, and cuDNN's usual one allows TF32.
    const bool bars_tf32 = p.type == DType::f32 && !p.allows_tf32;
    use_math(bars_tf32 ? kNoTensorCores : p.type == DType::f64 ? kUsualMath : kTensorCores);
    Suggestion suggestions[16];  // 8 algorithms, each in two kinds of arithmetic
    int found;
    check(ask(way.suggest, int(std::size(suggestions)), &found, suggestions),
          "choosing an algorithm");
    std::optional<Suggestion> best;
    for (Suggestion& each : std::span(suggestions, found)) {
      if (each.status != 0 || each.determinism != kRepeatable) continue;
      if (bars_tf32) each.mathType = kNoTensorCores;
      use_math(each.mathType);
      if (ask(way.measure, each.algo, &each.memory) != 0) continue;
      if (!best || each.memory < best->memory) best = each;
      if (each.memory <= kUsualWorkspaceBytes) break;
    }
    if (!best)
      throw Error(Fault::unsupported, "cuDNN has no repeatable algorithm for this convolution");
    use_math(best->mathType);
    return {
        {std::move(y), std::move(x), std::move(weight)}, std::move(how), best->algo, best->memory};
  }

  Api api_;
  Direction directions_[3] = {
      {api_.cudnnGetConvolutionForwardAlgorithm_v7, api_.cudnnGetConvolutionForwardWorkspaceSize,
       api_.cudnnConvolutionForward, GK_CONVOLUTION_X, GK_CONVOLUTION_WEIGHT},
      {api_.cudnnGetConvolutionBackwardDataAlgorithm_v7,
       api_.cudnnGetConvolutionBackwardDataWorkspaceSize, api_.cudnnConvolutionBackwardData,
       GK_CONVOLUTION_WEIGHT, GK_CONVOLUTION_Y},
      {api_.cudnnGetConvolutionBackwardFilterAlgorithm_v7,
       api_.cudnnGetConvolutionBackwardFilterWorkspaceSize, api_.cudnnConvolutionBackwardFilter,
       GK_CONVOLUTION_X, GK_CONVOLUTION_Y}};
};

}  // namespace

const Cudnn& cudnn() {
  static const Library& library = *new Library;
  return library;
}

}  // namespace gk::cuda
