// What the two AVX-512 paths share: all but the dot product. A vector holds four columns of a whole block.
// Tests build the VNNI path against SIMDe, to check it on CPUs that lack the instructions.
#pragma once

#if defined(STOW_EMULATE_AVX512)
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/fmadd.h>
#define STOW_INSTRUCTION __attribute__((noinline))  // inlining the emulation takes minutes to compile
#else
#include <immintrin.h>
#define STOW_INSTRUCTION STOW_INLINE
#endif

#include "floats.h"

namespace stow {
namespace {

struct Avx512 {
  static constexpr int kLanes = 16, kTileTokens = 8;
  static constexpr bool kMixedSigns = true;
  typedef uint32_t Words __attribute__((vector_size(64)));
  typedef int32_t Ints __attribute__((vector_size(64)));
  typedef float Floats __attribute__((vector_size(64)));
  typedef uint16_t LaneHalves __attribute__((vector_size(32)));
  typedef int8_t LaneBytes __attribute__((vector_size(16)));

  static STOW_INSTRUCTION Floats multiply_add(Floats a, Floats b, Floats c) {
    return Floats(_mm512_fmadd_ps(__m512(a), __m512(b), __m512(c)));
  }

  // Floats near 1.5 * 2^23 are whole numbers, so adding it rounds, and leaves the integer in the low bits.
  static STOW_INLINE Ints round(Floats x) {
    asm("" : "+m"(x));  // a fused multiply-add would skip the rounding of x itself
    return Ints(Words(x + 0x1.8p23f) - 0x4b400000u);
  }
  static STOW_INLINE LaneBytes low_bytes(Ints x) { return __builtin_convertvector(x, LaneBytes); }
  static STOW_INLINE Floats load_bfloat16(const uint8_t* from) {
    return Floats(__builtin_convertvector(load<LaneHalves>(from), Words) << 16);
  }
  static STOW_INSTRUCTION Floats load_float16(const uint16_t* from) {
#if defined(STOW_EMULATE_AVX512)  // which SIMDe lacks
    Floats values;
    for (int i = 0; i < kLanes; ++i) values[i] = from_float16(from[i]);
    return values;
#else  // The mask keeps every lane; without one, GCC 12 warns about its own header.
    return Floats(_mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from)));
#endif
  }
  static STOW_INLINE Floats load_int8(const int8_t* from) {
    return __builtin_convertvector(__builtin_convertvector(load<LaneBytes>(from), Ints), Floats);
  }
};

}  // namespace
}  // namespace stow
