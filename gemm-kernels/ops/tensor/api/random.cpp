// gk_random.
#include "ops/tensor/api/staging.h"

namespace gk::api::toolkit {
namespace {

class Random final : public Operation {
 public:
  explicit Random(const gk_random_args& args) {
    if (args.distribution != GK_UNIFORM && args.distribution != GK_NORMAL) {
      bad_value("distribution is ", args.distribution, ", but must be GK_UNIFORM or GK_NORMAL");
    }
    if (args.distribution == GK_UNIFORM && (args.mean || args.std)) {
      bad_value("mean or std is set, but both must be NULL for GK_UNIFORM");
    }
    // Not float64: cuRAND's doubles at different offsets overlap.
    out_ = reader_.required("out", args.out, kPlainFloats);
    require_unused(args.reserved);
    require_writable(out_, {});
    draw_ = {args.distribution, args.seed, args.offset,
             read_finite("mean", args.mean ? *args.mean : 0),
             read_finite("std", args.std ? *args.std : 1)};
    if (draw_.std < 0) bad_value("std is ", draw_.std, ", but must not be negative");
  }

  void solve(Call& call) const override {
    const Curand& library = GK_BACKEND(call, curand)();
    if (out_.elements == 0) return;
    const Staging staging(Order::row_major, call);
    const int64_t count = round_up<int64_t>(out_.elements, draw_.distribution == GK_NORMAL ? 2 : 1);
    static_assert(Call::kAlignment % (2 * sizeof(float)) == 0,
                  "scratch has room for the last pair");
    View floats = out_;
    floats.type = DType::f32;
    const bool is_direct = out_.type == DType::f32 && count == out_.elements;
    floats = is_direct ? staging.to_write(out_) : staging.scratch_like(floats);
    library.generate(draw_, static_cast<float*>(floats.at(0)), count, call);
    staging.copy(floats, out_);
  }

 private:
  View out_;
  Draw draw_;
};

}  // namespace
}  // namespace gk::api::toolkit

GK_DEFINE_ENTRY_POINTS(random, gk::api::toolkit::Random)
