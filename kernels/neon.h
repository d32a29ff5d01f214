// NEON with the dot product extension. Its operands share a sign, and a block is four vectors.
#pragma once

#include <arm_neon.h>

#include "layout.h"

namespace stow {
namespace {

struct Isa {
  static constexpr int kLanes = 4, kTileTokens = 4;
  static constexpr bool kNarrow = false, kMixedSigns = false;
  typedef uint32_t Words __attribute__((vector_size(16)));
  typedef int32_t Ints __attribute__((vector_size(16)));
  typedef float Floats __attribute__((vector_size(16)));
  using Sum = Ints;

  static STOW_INLINE Sum dot(Sum sum, Words weights, Words codes) {
    return Sum(vdotq_s32(int32x4_t(sum), int8x16_t(weights), int8x16_t(codes)));
  }
  static STOW_INLINE Ints widen(Sum sum, Sum factor) { return sum * factor; }
  static STOW_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
    return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
  }
  static STOW_INLINE Ints round(Floats x) { return Ints(vcvtnq_s32_f32(float32x4_t(x))); }

  static STOW_INLINE uint32_t low_bytes(Ints x) {
    const int16x4_t halves = vmovn_s32(int32x4_t(x));
    return vget_lane_u32(vreinterpret_u32_s8(vmovn_s16(vcombine_s16(halves, halves))), 0);
  }
  static STOW_INLINE Floats load_bfloat16(const uint8_t* from) {
    return Floats(vshll_n_u16(vcreate_u16(load<uint64_t>(from)), 16));
  }
  static STOW_INLINE Floats load_float16(const uint16_t* from) {
    return Floats(vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))));
  }
  static STOW_INLINE Floats load_int8(const int8_t* from) {
    return Floats(vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(from)))))));
  }
  template <class Vector>
  static STOW_INLINE void pin(Vector& vector) {
    asm("" : "+w"(vector));
  }
};

}  // namespace
}  // namespace stow
