// One token: each packed byte is used once, so the work is to keep memory streaming.
//
// With unsigned weight codes u and activation codes a, a span of columns contributes
//   scale * sum (u - origin) * (a - zero)
//   = scale * (sum u * a  -  zero * sum u  -  origin * sum (a - zero)).
// The last sum belongs to the token, and is known. All three are exact.
#pragma once

#include "common.h"

namespace stow {
namespace {

#ifndef PF
#define PF 2048
#endif
constexpr int kPrefetchBytes = PF;

// How many quads of unsigned `bits`-bit codes can be added bytewise, and their products summed.
// Narrow sums hold 2 * 128 * 127 at most.
constexpr int quads_per_run(int bits) { return 1 << ((Isa::kNarrow ? 7 : 8) - bits); }

// The sum of field * (a - zero) over quads [First, First + Quads), where `field` is bits
// [Low, Low + Width) of each code.
template <int Bits, int Low, int Width, int First, int Quads>
STOW_INLINE void add_products(const uint8_t* chunk, const uint8_t* codes, Words zero, Ints (&products)[kParts]) {
  constexpr int kRun = Quads < quads_per_run(Width) ? Quads : quads_per_run(Width);
  unroll<Quads / kRun>([&](auto run) STOW_LAMBDA {
    Sum sums[kParts] = {};
    Words fields[kParts] = {};
    unroll<kRun>([&](auto i) STOW_LAMBDA {
      constexpr int j = First + decltype(run)::value * kRun + i;
      const Words a = broadcast_quad(codes + 4 * j);
      for (int p = 0; p < kParts; ++p) {
        const Words field = extract<j * Bits + Low, Width, Words>(chunk + p * sizeof(Words));
        sums[p] = Isa::dot_unsigned(sums[p], field, a);
        fields[p] += field;
        Isa::pin(sums[p]);
        Isa::pin(fields[p]);
      }
    });
    for (int p = 0; p < kParts; ++p) {
      const Sum offsets = Isa::dot_unsigned(Sum{}, fields[p], zero);
      if constexpr (Isa::kNarrow && 2 * kRun > quads_per_run(Width)) {  // the difference needs 17 bits
        products[p] += Isa::widen(sums[p]) - Isa::widen(offsets);
      } else {
        products[p] += Isa::widen(sums[p] - offsets);
      }
    }
  });
}

template <int Bits, int Span>
Block stream_block(const Job& job, int64_t block) {
  constexpr int kQuads = Span / 4;
  const Weight w = job.weight;
  const uint8_t* chunk = w.codes + block * w.chunks * Bits * kLineBytes;
  const uint8_t* codes = job.codes;
  const float* sums = job.sums;
  const Words zero = Words{} + each_byte(uint8_t(job.grids[0].zero + code_offset(job)));
  GroupCursor group(w, block, 0);
  Block totals = {};

  for (int64_t left = w.columns; left > 0; left -= kChunkColumns) {
    for (int line = 0; line < Bits; ++line) prefetch(chunk, kPrefetchBytes + line * kLineBytes);
    prefetch(w.scales, group.at * (w.wide_scales ? 4 : 2) + 512);
    unroll<kChunkColumns / Span>([&](auto s) STOW_LAMBDA {
      if (s * Span >= left) return;  // padding past the last group
      Ints products[kParts] = {};
      if constexpr (Isa::kNarrow && Bits == 8) {  // one product of whole bytes would saturate
        add_products<Bits, 4, 4, s * kQuads, kQuads>(chunk, codes, zero, products);
        for (int p = 0; p < kParts; ++p) products[p] *= 16;
        add_products<Bits, 0, 4, s * kQuads, kQuads>(chunk, codes, zero, products);
      } else {
        add_products<Bits, 0, Bits, s * kQuads, kQuads>(chunk, codes, zero, products);
      }
      for (int p = 0; p < kParts; ++p) {
        const int64_t at = group.at + p * kLanes;
        const Floats origin = w.zeros ? Isa::load_int8(w.zeros + at) + float(1 << (Bits - 1))
                                      : Floats{} + default_origin(Bits);
        totals.part[p] += load_scales(w, at) * (to_floats(products[p]) - origin * sums[s]);
      }
      group.advance(w, Span);
    });
    chunk += Bits * kLineBytes;
    codes += kChunkColumns;
    sums += kChunkColumns / Span;
  }
  return totals;
}

void stream(const Job& job, int64_t first_block, int64_t end_block) {
  Block (*kernel)(const Job&, int64_t) = nullptr;
  choose_bits(job.weight.bits, [&](auto bits) {
    choose<8, 16, 32>(job.weight.span, [&](auto span) { kernel = stream_block<decltype(bits)::value, span>; });
  });
  for (int64_t block = first_block; block < end_block; ++block) {
    store_outputs(job, block, 0, kernel(job, block), load_bias(job, block));
  }
}

}  // namespace
}  // namespace stow
