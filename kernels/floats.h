// Conversions between float32 and the other float types. They have no branches, so that the compiler
// vectorizes them for whichever instruction set the including file is built for.
#pragma once

#include "layout.h"

namespace stow {

static STOW_INLINE uint32_t bits_of(float value) { return load<uint32_t>(&value); }
static STOW_INLINE float float_of(uint32_t bits) { return load<float>(&bits); }

static STOW_INLINE uint32_t pick(bool first, uint32_t a, uint32_t b) {
  const uint32_t mask = -uint32_t{first};
  return (a & mask) | (b & ~mask);
}

static STOW_INLINE float from_bfloat16(uint32_t half) { return float_of(half << 16); }

static STOW_INLINE uint16_t to_bfloat16(float value) {
  const uint32_t bits = bits_of(value);
  const uint32_t nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return uint16_t(pick(value != value, 0x7fc0, nearest_even));
}

constexpr uint32_t kRebias = (127 - 15) << 23;  // between the exponents of float16 and float32

static STOW_INLINE float from_float16(uint32_t half) {
  const int32_t size = half & 0x7fff;
  const uint32_t normal = (uint32_t(size) << 13) + pick(size >= 0x7c00, 2 * kRebias, kRebias);
  const uint32_t subnormal = bits_of(float(size) * 0x1p-24f);
  return float_of((half & 0x8000) << 16 | pick(size < 0x400, subnormal, normal));
}

static STOW_INLINE uint16_t to_float16(float value) {
  const uint32_t size = bits_of(value) & 0x7fffffff;
  const uint32_t normal = (size - kRebias + 0xfff + (size >> 13 & 1)) >> 13;
  // Floats just above 0.5 are 2^-24 apart, as float16's subnormals are, so the addition rounds for us.
  const uint32_t subnormal = bits_of(float_of(size) + 0.5f) - bits_of(0.5f);
  const uint32_t finite = pick(size < bits_of(0x1p-14f), subnormal, normal);
  const uint32_t half = pick(size < bits_of(0x1p16f), finite, pick(value != value, 0x7e00, 0x7c00));
  return uint16_t((bits_of(value) >> 16 & 0x8000) | half);
}

static STOW_INLINE int float_bytes(Type type) {
  return type == Type::kFloat64 ? 8 : type == Type::kFloat32 ? 4 : 2;
}

// Reads values [first, first + count) of an array of `type`.
static STOW_INLINE void read_floats(const void* array, Type type, int64_t first, int64_t count,
                                    float* __restrict out) {
  if (count == 0) return;  // an empty array may have no address
  const uint8_t* in = static_cast<const uint8_t*>(array) + first * float_bytes(type);
  if (type == Type::kFloat32) {
    std::memcpy(out, in, count * sizeof(float));
  } else if (type == Type::kBfloat16) {
    for (int64_t i = 0; i < count; ++i) out[i] = from_bfloat16(load<uint16_t>(in + 2 * i));
  } else if (type == Type::kFloat16) {
    for (int64_t i = 0; i < count; ++i) out[i] = from_float16(load<uint16_t>(in + 2 * i));
  } else {
    for (int64_t i = 0; i < count; ++i) out[i] = float(load<double>(in + 8 * i));
  }
}

// Writes values [first, first + count) of an array of `type`.
static STOW_INLINE void write_floats(void* array, Type type, int64_t first, int64_t count,
                                     const float* __restrict in) {
  uint8_t* out = static_cast<uint8_t*>(array) + first * float_bytes(type);
  if (type == Type::kFloat32) {
    std::memcpy(out, in, count * sizeof(float));
  } else if (type == Type::kBfloat16) {
    for (int64_t i = 0; i < count; ++i) store(out + 2 * i, to_bfloat16(in[i]));
  } else if (type == Type::kFloat16) {
    for (int64_t i = 0; i < count; ++i) store(out + 2 * i, to_float16(in[i]));
  } else {
    for (int64_t i = 0; i < count; ++i) store(out + 8 * i, double{in[i]});
  }
}

}  // namespace stow
