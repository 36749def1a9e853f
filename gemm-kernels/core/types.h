// The table of element types. Names, sizes, sets and predicates all come from it.
#pragma once

#include <array>
#include <cstdint>
#include <iterator>

namespace gk {

// Each value is the type's code in the C header, and its place in `kTypes`. That header is not
// included, so that a new operation does not recompile every kernel.
// clang-format off
enum class DType : int32_t {
  none, f32, f16, bf16, e4m3, e5m2, e8m0, i32, i64, i8, u8, i4, u4, b1, nf4, e2m1, fp4,
  nvfp4, packed_i8, packed_u8, packed_e4m3, f64, i16, boolean,
};
// clang-format on

enum class TypeKind {
  none,
  plain_float,   // needs no scale
  fp8,           // stands for its value times a scale
  exponent,      // a power of two, for scales
  wide_integer,  // indices and exact sums
  integer,       // an operand of a product with whole-number sums
  binary,        // likewise, where the product counts differing bits
  levels,        // an index into a list of values
  weight_byte,   // another type's byte, in a weight that meets plain floats
  general,       // known only to the tensor toolkit
};

// What each code of a packed type stands for.
using Levels = std::array<float, 16>;

inline constexpr Levels kInt4Levels = {0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1};
inline constexpr Levels kUint4Levels = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
inline constexpr Levels kSigns = {1, -1};  // for `differing_bits`
inline constexpr Levels kNf4Levels = {-1.0f,        -0.6961928f,  -0.52507305f,  -0.3949175f,
                                      -0.28444138f, -0.18477343f, -0.091050036f, 0.0f,
                                      0.0795803f,   0.1609302f,   0.2461123f,    0.33791524f,
                                      0.44070983f,  0.562617f,    0.72295684f,   1.0f};
inline constexpr Levels kE2m1Levels = {0.0f,  0.5f,  1.0f,  1.5f,  2.0f,  3.0f,  4.0f,  6.0f,
                                       -0.0f, -0.5f, -1.0f, -1.5f, -2.0f, -3.0f, -4.0f, -6.0f};
inline constexpr Levels kFp4Levels = {
    0.0f, 1.0f / 192,  2.0f / 3,  1.0f,  1.0f / 3,  0.5f,  1.0f / 6,  0.25f,
    0.0f, -1.0f / 192, -2.0f / 3, -1.0f, -1.0f / 3, -0.5f, -1.0f / 6, -0.25f};

struct TypeRow {
  DType type;
  const char* name;  // in messages: torch's, or Python's for a packed format
  int bits;
  TypeKind kind;
  Levels levels = {};
  DType element = type;  // for a `weight_byte`, that other type

  // These follow from the above.
  bool is_fp8 = kind == TypeKind::fp8;
  bool is_integer = kind == TypeKind::integer || kind == TypeKind::binary;
  bool is_packed = bits < 8 || kind == TypeKind::weight_byte;
  bool is_packed_weight = is_packed && kind != TypeKind::binary;
  bool is_four_bit = bits == 4;
  int bytes = (bits + 7) / 8;
  int packing_shift = (bits <= 4) + (bits <= 2) + (bits <= 1);
};

inline constexpr TypeRow kTypes[] = {
    {DType::none, "none", 8, TypeKind::none},
    {DType::f32, "float32", 32, TypeKind::plain_float},
    {DType::f16, "float16", 16, TypeKind::plain_float},
    {DType::bf16, "bfloat16", 16, TypeKind::plain_float},
    {DType::e4m3, "float8_e4m3fn", 8, TypeKind::fp8},
    {DType::e5m2, "float8_e5m2", 8, TypeKind::fp8},
    {DType::e8m0, "float8_e8m0fnu", 8, TypeKind::exponent},
    {DType::i32, "int32", 32, TypeKind::wide_integer},
    {DType::i64, "int64", 64, TypeKind::wide_integer},
    {DType::i8, "int8", 8, TypeKind::integer},
    {DType::u8, "uint8", 8, TypeKind::integer},
    {DType::i4, "int4", 4, TypeKind::integer, kInt4Levels},
    {DType::u4, "uint4", 4, TypeKind::integer, kUint4Levels},
    {DType::b1, "binary", 1, TypeKind::binary, kSigns},
    {DType::nf4, "nf4", 4, TypeKind::levels, kNf4Levels},
    {DType::e2m1, "mxfp4", 4, TypeKind::levels, kE2m1Levels},
    {DType::fp4, "fp4", 4, TypeKind::levels, kFp4Levels},
    {DType::nvfp4, "nvfp4", 4, TypeKind::levels, kE2m1Levels},
    {DType::packed_i8, "packed int8", 8, TypeKind::weight_byte, {}, DType::i8},
    {DType::packed_u8, "packed uint8", 8, TypeKind::weight_byte, {}, DType::u8},
    {DType::packed_e4m3, "packed e4m3", 8, TypeKind::weight_byte, {}, DType::e4m3},
    {DType::f64, "float64", 64, TypeKind::general},
    {DType::i16, "int16", 16, TypeKind::general},
    {DType::boolean, "bool", 8, TypeKind::general},
};

inline constexpr int kTypeCount = std::size(kTypes);

// For host code. Device code uses the functions of common.h, which read no memory.
constexpr const TypeRow& type_row(DType type) { return kTypes[int(type)]; }

constexpr bool has_rows_in_place() {
  for (int code = 0; code < kTypeCount; ++code) {
    if (int(kTypes[code].type) != code) return false;
  }
  return true;
}
static_assert(has_rows_in_place(), "kTypes must list the types by their codes");

}  // namespace gk
