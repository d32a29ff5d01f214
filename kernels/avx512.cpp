// AVX-512 without VNNI, as on Skylake servers: AVX2's 16-bit sums, at twice the width.
#include "avx512.h"

namespace stow {
namespace {

struct Isa : Avx512 {
  static constexpr bool kNarrow = true;
  typedef int16_t Sum __attribute__((vector_size(64)));

  static STOW_INLINE Sum dot(Sum sum, Words weights, Words codes) {
    return sum + Sum(_mm512_maddubs_epi16(__m512i(weights), __m512i(codes)));
  }
  static STOW_INLINE Ints widen(Sum sum, Sum factor) {
    return Ints(_mm512_madd_epi16(__m512i(sum), __m512i(factor)));
  }
  template <class Vector>
  static STOW_INLINE void pin(Vector& vector) {
    asm("" : "+v"(vector));
  }
};

}  // namespace
}  // namespace stow

#include "simd/definitions.h"

const stow::Path stow::kAvx512 = {"avx512", quantize, multiply, kFloatRows, kSteps};
