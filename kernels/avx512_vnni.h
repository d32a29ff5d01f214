// AVX-512 VNNI: one instruction multiplies four columns of a whole block into 32-bit sums.
#pragma once

#include "avx512.h"

namespace stow {
namespace {

struct Isa : Avx512 {
  static constexpr bool kNarrow = false;
  using Sum = Ints;

  static STOW_INSTRUCTION Sum dot(Sum sum, Words weights, Words codes) {
    return Sum(_mm512_dpbusd_epi32(__m512i(sum), __m512i(weights), __m512i(codes)));
  }
  static STOW_INLINE Ints widen(Sum sum, Sum factor) { return sum * factor; }
  template <class Vector>
  static STOW_INLINE void pin(Vector&) {}
};

}  // namespace
}  // namespace stow
