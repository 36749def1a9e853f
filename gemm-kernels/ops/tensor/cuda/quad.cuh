// Moves quads between memory and registers, for element types that are known only at run time.
#pragma once

#include "device/convert.cuh"
#include "ops/tensor/arithmetic.h"
#include "ops/tensor/plan/tiling.h"

namespace gk::cuda::toolkit {

using namespace gk::tensor;

template <class To, class From>
GK_DEVICE To same_bytes(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// As the bytes lay in memory, so that nothing waits for a load until the quad is decoded.
template <class T>
struct RawQuad {
  uint32_t words[kQuad * sizeof(T) / 4];

  template <class Bits>
  GK_DEVICE Bits get(int element) const {
    if constexpr (sizeof(Bits) == 8) {
      return Bits(words[2 * element] | uint64_t{words[2 * element + 1]} << 32);
    } else {
      return Bits(words[element * sizeof(Bits) / 4] >> element * sizeof(Bits) % 4 * 8);
    }
  }

  // Into words that are still 0.
  template <class Bits>
  GK_DEVICE void put(int element, Bits bits) {
    words[element * sizeof(Bits) / 4] |= uint32_t(bits) << element * sizeof(Bits) % 4 * 8;
    if constexpr (sizeof(Bits) == 8) words[2 * element + 1] = bits >> 32;
  }

  template <class Bits>
  GK_DEVICE void load(const Bits* address) {
    if constexpr (sizeof(Bits) == 1) {
      words[0] = *reinterpret_cast<const uint32_t*>(address);
    } else if constexpr (sizeof(Bits) == 2) {
      const uint2 two = *reinterpret_cast<const uint2*>(address);
      words[0] = two.x, words[1] = two.y;
    } else {
#pragma unroll
      for (int i = 0; i < int(sizeof(Bits)); i += 4) {
        const uint4 four = reinterpret_cast<const uint4*>(address)[i / 4];
        words[i] = four.x, words[i + 1] = four.y, words[i + 2] = four.z, words[i + 3] = four.w;
      }
    }
  }

  template <class Bits>
  GK_DEVICE void store(Bits* address) const {
    if constexpr (sizeof(Bits) == 1) {
      *reinterpret_cast<uint32_t*>(address) = words[0];
    } else if constexpr (sizeof(Bits) == 2) {
      *reinterpret_cast<uint2*>(address) = {words[0], words[1]};
    } else {
#pragma unroll
      for (int i = 0; i < int(sizeof(Bits)); i += 4) {
        reinterpret_cast<uint4*>(address)[i / 4] = {words[i], words[i + 1], words[i + 2],
                                                    words[i + 3]};
      }
    }
  }
};

// Which element types an access must know. Each costs code.
enum class Reach {
  own,        // those that are computed in T
  with_bool,  // and bool
  any,        // and FP8; a result may have any type at all
};

// Calls `visit` with an unsigned integer of that size.
template <class T, Reach kReach, class Visit>
GK_DEVICE void with_bits(int bytes, Visit visit) {
  if constexpr (!kIsReal<T> || kReach != Reach::own) {
    if (bytes == 1) return visit(uint8_t());
  }
  if constexpr (!std::is_same_v<T, double>) {
    if (bytes == 2) return visit(uint16_t());
  }
  if constexpr (!kIsReal<T>) {
    if (bytes == 4) return visit(uint32_t());
  }
  visit(std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>());
}

// Calls `visit` with such an integer, and the function that turns it into its value.
template <class T, Reach kReach, class Visit>
GK_DEVICE void with_decoder(DType type, Visit visit) {
  if constexpr (!kIsReal<T> || kReach != Reach::own) {
    if (type == DType::boolean) return visit(uint8_t(), [](uint8_t bits) { return T(bits != 0); });
  }
  if constexpr (std::is_same_v<T, float>) {
    if constexpr (kReach == Reach::any) {
      if (is_fp8(type))
        return visit(uint8_t(), [type](uint8_t bits) { return fp8_to_float(type, bits); });
    }
    if (type == DType::bf16)
      return visit(uint16_t(), [](uint16_t bits) { return factor_of(DType::bf16, bits); });
    if (type == DType::f16)
      return visit(uint16_t(), [](uint16_t bits) { return factor_of(DType::f16, bits); });
    visit(uint32_t(), [](uint32_t bits) { return __uint_as_float(bits); });
  } else if constexpr (std::is_same_v<T, double>) {
    visit(uint64_t(), [](uint64_t bits) { return same_bytes<double>(bits); });
  } else {
    if (type == DType::u8) return visit(uint8_t(), [](uint8_t bits) { return T(bits); });
    if (type == DType::i8) return visit(uint8_t(), [](uint8_t bits) { return T(int8_t(bits)); });
    if (type == DType::i16)
      return visit(uint16_t(), [](uint16_t bits) { return T(int16_t(bits)); });
    if (type == DType::i32)
      return visit(uint32_t(), [](uint32_t bits) { return T(int32_t(bits)); });
    visit(uint64_t(), [](uint64_t bits) { return T(bits); });
  }
}

// Calls `visit` with the function that turns a value into an element's bits.
template <class T, Reach kReach, class Visit>
GK_DEVICE void with_encoder(const Access& to, Visit visit) {
  constexpr bool kAny = kReach == Reach::any;
  const DType type = to.type;
  if constexpr (kAny || std::is_same_v<T, float>) {
    if (type == DType::bf16)
      return visit([](T x) { return uint16_t(pack_16bit(DType::bf16, x, 0)); });
    if (type == DType::f32) return visit([](T x) { return __float_as_uint(x); });
    if (type == DType::f16)
      return visit([](T x) { return uint16_t(pack_16bit(DType::f16, x, 0)); });
  }
  if constexpr (kAny || std::is_same_v<T, double>) {
    if (type == DType::f64) return visit([](T x) { return same_bytes<uint64_t>(double(x)); });
  }
  if constexpr (!kIsReal<T> || kReach != Reach::own) {
    if (type == DType::boolean) return visit([](T x) { return uint8_t(x != 0); });
  }
  if constexpr (kAny) {
    if (type == DType::e4m3) return visit([](T x) { return uint8_t(pack_fp8(DType::e4m3, x, 0)); });
    if (type == DType::e5m2)
      return visit([](T x) { return with_e5m2_overflow(pack_fp8(DType::e5m2, x, 0), x); });
  }
  if constexpr (kAny || !kIsReal<T>) {
    with_bits<int64_t, kReach>(to.bytes, [&](auto bits) GK_INLINE {
      visit([](T x) { return decltype(bits)(to_integer(x)); });
    });
  }
}

template <Reach kReach, class T>
GK_DEVICE void decode(const Access& from, const RawQuad<T>& raw, T (&values)[kQuad]) {
  if (!from.present()) {
#pragma unroll
    for (T& value : values) value = from.number<T>();
    return;
  }
  with_decoder<T, kReach>(from.type, [&](auto bits, auto value_of) GK_INLINE {
#pragma unroll
    for (int i = 0; i < kQuad; ++i) values[i] = value_of(raw.template get<decltype(bits)>(i));
  });
}

// The first `count` of them.
template <Reach kReach, class T>
GK_DEVICE void store_quad(const Access& to, int64_t offset, int count, const T (&values)[kQuad]) {
  with_encoder<T, kReach>(to, [&](auto bits_of) GK_INLINE {
    using Bits = decltype(bits_of(T()));
    Bits* const address = static_cast<Bits*>(to.data) + offset;
    Bits bits[kQuad];
#pragma unroll
    for (int i = 0; i < kQuad; ++i) bits[i] = bits_of(values[i]);
    if (to.has_whole_quads && count == kQuad) {
      RawQuad<Bits> raw = {};
#pragma unroll
      for (int i = 0; i < kQuad; ++i) raw.put(i, bits[i]);
      raw.store(address);
    } else {
#pragma unroll
      for (int i = 0; i < kQuad; ++i) {
        if (i < count) address[i * to.element_stride] = bits[i];
      }
    }
  });
}

template <class T>
GK_DEVICE T load_one(const Access& from, int64_t offset) {
  T value;
  with_decoder<T, Reach::own>(from.type, [&](auto bits, auto value_of) GK_INLINE {
    value = value_of(static_cast<const decltype(bits)*>(from.data)[offset]);
  });
  return value;
}

template <class T>
GK_DEVICE void store_one(const Access& to, int64_t offset, T value) {
  if (!to.present()) return;
  with_encoder<T, Reach::with_bool>(to, [&](auto bits_of) GK_INLINE {
    static_cast<decltype(bits_of(value))*>(to.data)[offset] = bits_of(value);
  });
}

}  // namespace gk::cuda::toolkit
