#include "core/rows.h"

#include <algorithm>
#include <array>
#include <limits>

namespace gk::cpu {
namespace {

constexpr uint32_t kInfinityBits = 0x7f800000u;

// A sign, an exponent and a mantissa, with subnormals. Codes leave out the sign.
template <class Storage, int kMantissa, int kBias, uint32_t kLargestFinite, bool kHasInfinity>
struct SmallFloat {
  using Bits = Storage;
  static constexpr int kSignShift = 8 * sizeof(Bits) - 1;
  static constexpr int kDropped = 23 - kMantissa;
  static constexpr uint32_t kNan = (1u << kSignShift) - 1;
  static constexpr uint32_t kRebias = (127 - kBias) << kMantissa;
  // The last bit of an fp32 with these bits is worth as much as our smallest subnormal.
  static constexpr uint32_t kSubnormalBase = (128 - kBias + kDropped) << 23;

  static float decode(Bits bits) {
    const uint32_t code = bits & kNan;
    float magnitude = float_of((code + kRebias) << kDropped);
    if (code < 1u << kMantissa)
      magnitude = float_of(kSubnormalBase + code) - float_of(kSubnormalBase);
    if (code > kLargestFinite) {
      magnitude = kHasInfinity && code == kLargestFinite + 1
                      ? float_of(kInfinityBits)
                      : std::numeric_limits<float>::quiet_NaN();
    }
    return bits >> kSignShift ? -magnitude : magnitude;
  }

  static Bits encode(float value) {
    const uint32_t magnitude = magnitude_bits(value);
    if (magnitude > kInfinityBits) return kNan;
    uint32_t code;
    if (magnitude < (128 - kBias) << 23) {
      code = bits_of(float_of(magnitude) + float_of(kSubnormalBase)) - kSubnormalBase;
    } else {
      const uint32_t to_even = (1u << (kDropped - 1)) - 1 + (magnitude >> kDropped & 1);
      code = ((magnitude + to_even) >> kDropped) - kRebias;
    }
    const uint32_t ceiling = sizeof(Bits) == 1 ? kLargestFinite : kLargestFinite + 1;
    return smaller(code, ceiling) | bits_of(value) >> 31 << kSignShift;
  }
};

using F16 = SmallFloat<uint16_t, 10, 15, 0x7bff, true>;
using E4m3 = SmallFloat<uint8_t, 3, 7, 0x7e, false>;
using E5m2 = SmallFloat<uint8_t, 2, 15, 0x7b, true>;

struct Bf16 {
  static float decode(uint16_t bits) { return float_of(uint32_t{bits} << 16); }
  static uint16_t encode(float value) {
    if (magnitude_bits(value) > kInfinityBits) return 0x7fff;
    return (bits_of(value) + 0x7fff + (bits_of(value) >> 16 & 1)) >> 16;
  }
};

float decode_e8m0(uint8_t exponent) {
  // The top mantissa bit turns exponent 0 into 2^-127, and 255 into NaN.
  return float_of(uint32_t{exponent} << 23 | (exponent == 0 || exponent == 255 ? 1u << 22 : 0u));
}

template <float (*decode)(uint8_t)>
const std::array<float, 256>& table_of() {
  static const std::array<float, 256> table = [] {
    std::array<float, 256> values;
    for (int bits = 0; bits < 256; ++bits) values[bits] = decode(bits);
    return values;
  }();
  return table;
}

void load_strided(const void* data, DType type, int64_t first, int64_t stride, int64_t count,
                  float* values) {
  type = type_row(type).element;
  const auto read = [&](const auto* elements, auto decode) {
    for (int64_t i = 0; i < count; ++i) values[i] = decode(elements[first + i * stride]);
  };
  const auto as_float = [](auto value) { return float(value); };
  if (type == DType::f32) {
    read(static_cast<const float*>(data), as_float);
  } else if (type == DType::i32) {
    read(static_cast<const int32_t*>(data), as_float);
  } else if (type == DType::i8) {
    read(static_cast<const int8_t*>(data), as_float);
  } else if (type == DType::u8) {
    read(static_cast<const uint8_t*>(data), as_float);
  } else if (is_packed(type)) {
    for (int64_t i = 0; i < count; ++i) {
      values[i] = value_of_code(type, load_code(data, type, first + i * stride));
    }
  } else if (type == DType::bf16) {
    read(static_cast<const uint16_t*>(data), [](uint16_t bits) { return Bf16::decode(bits); });
  } else if (type == DType::f16) {
    read(static_cast<const uint16_t*>(data), [](uint16_t bits) { return F16::decode(bits); });
  } else {
    const auto& table = type == DType::e4m3   ? table_of<E4m3::decode>()
                        : type == DType::e5m2 ? table_of<E5m2::decode>()
                                              : table_of<decode_e8m0>();
    read(static_cast<const uint8_t*>(data), [&](uint8_t bits) { return table[bits]; });
  }
}

}  // namespace

void load(const Matrix& matrix, const Run& run, float* values) {
  load_strided(matrix.data, matrix.type, matrix.offset(run.batch, run.row, run.col),
               matrix.col_stride, run.count, values);
}

float load_scale(const Scales& scales, int64_t batch, int64_t row, int64_t col) {
  float scale;
  load_strided(scales.data, scales.type, scales.offset(batch, row, col), 0, 1, &scale);
  return scale;
}

void load(const Operand& operand, const Run& run, float* values) {
  load(operand.values, run, values);
  if (!operand.scales.present()) return;
  const int64_t block_mask = (int64_t{1} << operand.scales.col_shift) - 1;
  for (int64_t i = 0; i < run.count;) {
    const float scale = load_scale(operand.scales, run.batch, run.row, run.col + i);
    const int64_t end = smaller(run.count, ((run.col + i) | block_mask) + 1 - run.col);
    for (; i < end; ++i) values[i] *= scale;
  }
}

void load(const Operand& operand, const Packing& packing, const Run& run, float* values) {
  if (!packing.zero_points.present() && !packing.order.present()) return load(operand, run, values);
  for (int64_t i = 0; i < run.count; ++i) {
    const int64_t col = stored_column(packing.order, run.batch, run.col + i);
    load(operand.values, {run.batch, run.row, col, 1}, &values[i]);
    values[i] -= zero_point_at(packing.zero_points, run.batch, run.row, col);
    if (operand.scales.present()) values[i] *= load_scale(operand.scales, run.batch, run.row, col);
  }
}

void apply_global_scale(const Packing& packing, const Run& run, float* values) {
  if (!packing.global_scales.present()) return;
  const float scale = load_scale(packing.global_scales, run.batch, run.row, 0);
  for (int64_t i = 0; i < run.count; ++i) values[i] *= scale;
}

void load(const Matrix& matrix, const Run& run, double* values) {
  for (int64_t i = 0; i < run.count; ++i) {
    if (matrix.type == DType::i32) {
      const int64_t at = matrix.offset(run.batch, run.row, run.col + i);
      values[i] = static_cast<const int32_t*>(matrix.data)[at];
    } else {
      float value;
      load(matrix, {run.batch, run.row, run.col + i, 1}, &value);
      values[i] = value;
    }
  }
}

void store(const Matrix& matrix, const Run& run, const float* values) {
  const int64_t first = matrix.offset(run.batch, run.row, run.col);
  const int64_t stride = matrix.col_stride, count = run.count;
  const auto write = [=](auto encode) {
    auto* elements = static_cast<decltype(encode(0.0f))*>(matrix.data);
    for (int64_t i = 0; i < count; ++i) elements[first + i * stride] = encode(values[i]);
  };
  switch (matrix.type) {
    case DType::bf16:
      return write([](float value) { return Bf16::encode(value); });
    case DType::f16:
      return write([](float value) { return F16::encode(value); });
    case DType::e4m3:
      return write([](float value) { return E4m3::encode(value); });
    case DType::e5m2:
      return write([](float value) { return E5m2::encode(value); });
    case DType::i8:
      return write([](float value) { return round_to_integer<int8_t>(value); });
    case DType::u8:
      return write([](float value) { return round_to_integer<uint8_t>(value); });
    case DType::i32:
      return write([](double value) { return round_to_integer<int32_t>(value); });
    default:
      return write([](float value) { return value; });
  }
}

void round_to(DType type, int64_t count, float* values) {
  if (type == DType::f32) return;
  std::transform(values, values + count, values, [type](float value) {
    if (type == DType::e4m3) return E4m3::decode(E4m3::encode(value));
    return type == DType::bf16 ? Bf16::decode(Bf16::encode(value))
                               : F16::decode(F16::encode(value));
  });
}

}  // namespace gk::cpu
