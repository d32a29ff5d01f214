// AVX2 has no 32-bit dot product. It multiplies bytes into sums of pairs, in 16 bits, and small codes
// let a whole group be added up there before one widening.
#include <immintrin.h>

#include "layout.h"

namespace stow {
namespace {

struct Isa {
  static constexpr int kLanes = 8, kTileTokens = 6;
  static constexpr bool kNarrow = true, kMixedSigns = true;
  typedef uint32_t Words __attribute__((vector_size(32)));
  typedef int32_t Ints __attribute__((vector_size(32)));
  typedef float Floats __attribute__((vector_size(32)));
  typedef int16_t Sum __attribute__((vector_size(32)));

  static STOW_INLINE Sum dot(Sum sum, Words weights, Words codes) {
    return sum + Sum(_mm256_maddubs_epi16(__m256i(weights), __m256i(codes)));
  }
  static STOW_INLINE Ints widen(Sum sum, Sum factor) {
    return Ints(_mm256_madd_epi16(__m256i(sum), __m256i(factor)));
  }
  static STOW_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
    return Floats(_mm256_fmadd_ps(__m256(a), __m256(b), __m256(c)));
  }
  static STOW_INLINE Ints round(Floats x) { return Ints(_mm256_cvtps_epi32(__m256(x))); }

  static STOW_INLINE uint64_t low_bytes(Ints x) {
    const __m256i halves = _mm256_shuffle_epi8(__m256i(x), _mm256_set1_epi32(0x0c080400));
    return _mm_cvtsi128_si64(
        _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
  }
  // One shuffle moves each value to the top of its lane, and clears the rest.
  static STOW_INLINE Floats load_bfloat16(const uint8_t* from) {
    const Words spread = {0x01008080, 0x03028080, 0x05048080, 0x07068080,
                          0x09088080, 0x0b0a8080, 0x0d0c8080, 0x0f0e8080};
    return Floats(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(from)), __m256i(spread)));
  }
  static STOW_INLINE Floats load_float16(const uint16_t* from) {
    return Floats(_mm256_cvtph_ps(load<__m128i>(from)));
  }
  static STOW_INLINE Floats load_int8(const int8_t* from) {
    return Floats(_mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)))));
  }
  template <class Vector>
  static STOW_INLINE void pin(Vector& vector) {
    asm("" : "+x"(vector));
  }
};

}  // namespace
}  // namespace stow

#include "simd/definitions.h"

const stow::Path stow::kAvx2 = {"avx2", quantize, multiply, kFloatRows, kSteps};
