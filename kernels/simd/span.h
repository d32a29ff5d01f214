// One span of a block's columns, times a few tokens: the arithmetic that every vector kernel shares.
//
// With unsigned weight codes u and activation codes a, a span adds this to an output:
//   weight's scale * (token's scale * sum u * a  -  origin * token's scale * sum a).
// The first sum is exact, and the second belongs to the token. The kernels take the spans in one order and
// round in the same places, so a token's result does not depend on which tokens come with it.
#pragma once

#include "common.h"

namespace stow {
namespace {

// One product of whole bytes would overflow a narrow sum, so there an 8-bit code is two digits of 4 bits.
constexpr int digit_count(int bits) { return Isa::kNarrow && bits == 8 ? 2 : 1; }

// A dot product of two signed operands needs 8-bit codes to be signed, too.
constexpr int code_shift(int bits) { return !Isa::kMixedSigns && bits == 8 ? 128 : 0; }

// One digit of a chunk's Quad-th four columns, for part p of its rows.
template <int Bits, int Digit, int Quad>
STOW_INLINE Words unpack_digit(const uint8_t* chunk, int p) {
  constexpr int kWidth = Bits / digit_count(Bits);
  return extract<Quad * Bits + Digit * kWidth, kWidth, Words>(chunk + p * sizeof(Words)) ^
         each_byte(code_shift(Bits));
}

// products[t] = sum u * a for the t-th token. `weights(digit, quad, p)` gives the span's codes.
template <int Bits, int Span, int Tokens, class Weights>
STOW_INLINE void multiply_span(Weights weights, const uint8_t* codes, int64_t stride,
                               Ints (&products)[Tokens][kParts]) {
  // How many quads fit in a partial sum. A narrow one holds 2 * 128 * 127.
  constexpr int kQuads = Span / 4, kRoom = 128 >> Bits / digit_count(Bits);
  constexpr int kRun = Isa::kNarrow && kRoom < kQuads ? kRoom : kQuads, kRuns = kQuads / kRun;
  unroll<digit_count(Bits) * kRuns>([&](auto run) STOW_LAMBDA {
    constexpr int kDigit = run / kRuns, kFirst = run % kRuns * kRun;
    Sum sums[Tokens][kParts] = {};
    unroll<kRun>([&](auto j) STOW_LAMBDA {
      Words u[kParts];
      unroll<kParts>([&](auto p) STOW_LAMBDA {
        u[p] = weights(Constant<kDigit>{}, Constant<kFirst + decltype(j)::value>{}, p);
        Isa::pin(u[p]);
      });
      unroll<Tokens>([&](auto t) STOW_LAMBDA {
        const Words a = Words{} + load<uint32_t>(codes + t * stride + 4 * (kFirst + j));
        unroll<kParts>([&](auto p) STOW_LAMBDA {
          sums[t][p] = Isa::dot(sums[t][p], u[p], a);
          Isa::pin(sums[t][p]);
        });
      });
    });
    unroll<Tokens * kParts>([&](auto i) STOW_LAMBDA {
      Ints& product = products[i / kParts][i % kParts];
      const Ints wide = Isa::widen(sums[i / kParts][i % kParts], Sum{} + int16_t(kDigit ? 16 : 1));
      product = run == 0 ? wide : product + wide;
      Isa::pin(product);
    });
  });
}

// Part p of a group's origins, for a weight that has zeros. `at` counts values from their start.
STOW_INLINE Floats load_origins(const Weight& w, int64_t at, int p) {
  return Isa::load_int8(w.zeros + at + p * kLanes) + float((1 << (w.bits - 1)) - code_shift(w.bits));
}

// Scales a span's products, and adds them to the tokens' totals. `factors` are the first token's.
// `origins(p)` is called only if the weight has zeros.
template <int Tokens, class Origins>
STOW_INLINE void add_span(const Ints (&products)[Tokens][kParts], const uint8_t* factors, int64_t stride,
                          const Block& scales, bool has_zeros, Origins origins, Block* totals) {
  asm volatile("" : "+r"(totals));  // they stay in memory, as the registers are needed for the sums
  Floats weight_scales[kParts];
  unroll<kParts>([&](auto p) STOW_LAMBDA { weight_scales[p] = scales.part[p]; });
  const auto add = [&](auto origin) STOW_LAMBDA {
    unroll<Tokens>([&](auto t) STOW_LAMBDA {
      const Floats scale = splat(load<float>(factors + t * stride + offsetof(SpanFactors, scale)));
      const Floats offset = splat(load<float>(factors + t * stride + offsetof(SpanFactors, offset)));
      unroll<kParts>([&](auto p) STOW_LAMBDA {
        const Floats sum = Isa::multiply_add(to_floats(products[t][p]), scale, offset * origin(p));
        totals[t].part[p] = Isa::multiply_add(sum, weight_scales[p], totals[t].part[p]);
      });
    });
  };
  if (__builtin_expect(has_zeros, false)) {
    Floats loaded[kParts];
    unroll<kParts>([&](auto p) STOW_LAMBDA { loaded[p] = origins(p); });
    add([&](int p) STOW_LAMBDA { return loaded[p]; });
  } else {
    add([](int) STOW_LAMBDA { return 1.0f; });
  }
}

}  // namespace
}  // namespace stow
