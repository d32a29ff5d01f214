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

// Prefetching further ahead measured slower.
constexpr int kCodesAhead = 256, kScalesAhead = 128;  // bytes

// The token's zero, as each byte and as each partial sum of a vector.
struct Zero {
  Words bytes;
  Sum sums;
};

// The sum of field * (a - zero) over quads [First, First + Quads), where `field` is bits
// [Low, Low + Width) of each code.
template <int Bits, int Low, int Width, int First, int Quads>
STOW_INLINE void add_products(const uint8_t* chunk, const uint8_t* codes, const Zero& zero,
                              Ints (&products)[kParts]) {
  // How many quads fit in a partial sum (a narrow one holds 2 * 128 * 127), and how many fields in a byte.
  constexpr int kSumRun = Isa::kNarrow ? 128 >> Width : Quads, kFieldRun = 256 >> Width;
  // Unless a narrow sum has room for the zero's share too, that is multiplied in as the sum is widened.
  constexpr bool kLate = Isa::kNarrow && 2 * Quads > kSumRun;
  Sum sums[kParts] = {}, shares[kParts] = {};
  Words fields[kParts] = {};
  unroll<Quads>([&](auto i) STOW_LAMBDA {
    constexpr int j = First + i, done = i + 1;
    const Words a = broadcast_quad(codes + 4 * j);
    for (int p = 0; p < kParts; ++p) {
      const Words field = extract<j * Bits + Low, Width, Words>(chunk + p * sizeof(Words));
      sums[p] = Isa::dot_unsigned(sums[p], field, a);
      fields[p] += field;
      Isa::pin(sums[p]);
      Isa::pin(fields[p]);
      if constexpr (done % kSumRun == 0 && done < Quads) {
        products[p] += Isa::widen(sums[p]);
        sums[p] = Sum{};
        Isa::pin(products[p]);
      }
      if constexpr (done % kFieldRun == 0 || done == Quads) {
        shares[p] = Isa::dot_unsigned(shares[p], fields[p], kLate ? Words{} + each_byte(1) : zero.bytes);
        fields[p] = Words{};
      }
    }
  });
  for (int p = 0; p < kParts; ++p) {
    products[p] +=
        kLate ? Isa::widen(sums[p]) - Isa::widen(shares[p], zero.sums) : Isa::widen(sums[p] - shares[p]);
  }
}

// For each nibble: each of its four bits, and how many are set.
constexpr uint8_t kBit[4][16] = {{0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1},
                                 {0, 0, 1, 1, 0, 0, 1, 1, 0, 0, 1, 1, 0, 0, 1, 1},
                                 {0, 0, 0, 0, 1, 1, 1, 1, 0, 0, 0, 0, 1, 1, 1, 1},
                                 {0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1}};
constexpr uint8_t kCount[16] = {0, 1, 1, 2, 1, 2, 2, 3, 1, 2, 2, 3, 2, 3, 3, 4};

// The same for a whole chunk of 1-bit codes, where arithmetic and not memory sets the pace.
// Looking up a nibble's bits, and their count, takes fewer instructions than shifting and masking.
STOW_INLINE void add_bit_products(const uint8_t* chunk, const uint8_t* codes, const Zero& zero,
                                  Ints (&products)[kParts]) {
  Sum sums[kParts] = {};
  Words counts[kParts] = {};
  unroll<2>([&](auto half) STOW_LAMBDA {
    Words nibbles[kParts];
    for (int p = 0; p < kParts; ++p) {
      nibbles[p] = extract<4 * half, 4, Words>(chunk + p * sizeof(Words));
      counts[p] += Isa::look_up(kCount, nibbles[p]);
    }
    unroll<4>([&](auto bit) STOW_LAMBDA {
      const Words a = broadcast_quad(codes + 4 * (4 * half + bit));
      for (int p = 0; p < kParts; ++p) {
        sums[p] = Isa::dot_unsigned(sums[p], Isa::look_up(kBit[bit], nibbles[p]), a);
        Isa::pin(sums[p]);
      }
    });
  });
  for (int p = 0; p < kParts; ++p)
    products[p] += Isa::widen(sums[p] - Isa::dot_unsigned(Sum{}, counts[p], zero.bytes));
}

// Adds up `count` blocks that lie `gap` blocks apart, a chunk of each in turn.
template <int Bits, int Span>
void stream_blocks(const Job& job, int64_t first_block, int64_t gap, int64_t count,
                   Block* __restrict totals) {
  [[maybe_unused]] constexpr int kQuads = Span / 4;
  constexpr int kChunkBytes = Bits * kLineBytes;
  const Weight w = job.weight;
  const uint8_t* first_chunk = w.codes + first_block * w.chunks * kChunkBytes;
  const uint8_t* codes = job.codes;
  const float* sums = job.sums;
  const int16_t stored_zero = int16_t(job.grids[0].zero + code_offset(job));
  const Zero zero = {Words{} + each_byte(uint8_t(stored_zero)), Sum{} + stored_zero};
  GroupCursor group(w, first_block, 0);

  for (int64_t left = w.columns; left > 0; left -= kChunkColumns) {
    unroll<kChunkColumns / Span>([&](auto s) STOW_LAMBDA {
      if (s * Span >= left) return;  // padding past the last group
      const uint8_t* chunk = first_chunk;
      int64_t at = group.at;
      for (Block* total = totals; total < totals + count; ++total) {
        if constexpr (s == 0) {
          for (int line = 0; line < Bits; ++line) prefetch(chunk, kCodesAhead + line * kLineBytes);
          prefetch(w.scales, (at << (1 + w.wide_scales)) + kScalesAhead);
        }
        const uint8_t* a = codes;
        asm("" : "+r"(a));  // broadcasts hoisted out of this loop would not fit in registers
        Ints products[kParts] = {};
        if constexpr (Isa::kNarrow && Bits == 8) {  // one product of whole bytes would saturate
          add_products<Bits, 4, 4, s * kQuads, kQuads>(chunk, a, zero, products);
          for (int p = 0; p < kParts; ++p) products[p] *= 16;
          add_products<Bits, 0, 4, s * kQuads, kQuads>(chunk, a, zero, products);
        } else if constexpr (Bits == 1 && Span == kChunkColumns) {
          add_bit_products(chunk, a, zero, products);
        } else {
          add_products<Bits, 0, Bits, s * kQuads, kQuads>(chunk, a, zero, products);
        }
        const Block scales = load_scales(w, at),
                    origins = load_origins(w, at, 1 << (Bits - 1), default_origin(Bits));
        for (int p = 0; p < kParts; ++p) {
          total->part[p] += scales.part[p] * (to_floats(products[p]) - origins.part[p] * sums[s]);
        }
        chunk += gap * w.chunks * kChunkBytes;
        at += gap * w.groups * kBlockRows;
      }
      group.advance(w, Span);
    });
    first_chunk += kChunkBytes;
    codes += kChunkColumns;
    sums += kChunkColumns / Span;
  }
}

void stream(const Job& job, int64_t first_block, int64_t end_block) {
  void (*kernel)(const Job&, int64_t, int64_t, int64_t, Block*) = nullptr;
  choose_bits(job.weight.bits, [&](auto bits) {
    choose<8, 16, 32>(job.weight.span,
                      [&](auto span) { kernel = stream_blocks<decltype(bits)::value, span>; });
  });
  const int64_t gap = ceil_div(end_block - first_block, kStreams);
  for (int64_t block = first_block; block < first_block + gap; ++block) {
    const int64_t count = ceil_div(end_block - block, gap);
    Block totals[kStreams];
    Floats zero = {};
    Isa::pin(zero);  // or GCC clears them with a string instruction, which measured 5% of a whole model
    unroll<kStreams * kParts>([&](auto i) STOW_LAMBDA { totals[i / kParts].part[i % kParts] = zero; });
    kernel(job, block, gap, count, totals);
    for (int64_t i = 0; i < count; ++i) {
      const auto total = [&](int64_t, int p) STOW_LAMBDA { return totals[i].part[p]; };
      store_outputs(job, block + i * gap, 0, 1, total);
    }
  }
}

}  // namespace
}  // namespace stow
