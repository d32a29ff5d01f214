// A few tokens: multiply straight from the packed bytes, and keep memory streaming meanwhile.
#pragma once

#include "span.h"

namespace stow {
namespace {

// Prefetching further ahead measured slower.
constexpr int kCodesAhead = 256, kScalesAhead = 128;  // bytes

// The tokens are one tile, or two of one size. If their number is odd, those two have a token in common.
constexpr int kStreamTile = Isa::kTileTokens > 4 ? 5 : 4;
static_assert(2 * kStreamTile <= kFewTokens);

// Adds up `count` blocks that lie `gap` blocks apart, a chunk of each in turn. The second tile's codes are
// `second` bytes after the first's, or that is 0. `totals` is [count][tiles][Tile].
template <int Bits, int Span, int Tile>
void stream_blocks(const Job& job, const uint8_t* codes, int64_t second, int64_t first_block, int64_t gap,
                   int64_t count, Block* __restrict totals) {
  constexpr int kChunkBytes = Bits * kLineBytes, kStride = span_bytes(Span);
  const Weight w = job.weight;
  const int64_t span_of_all_tokens = job.tokens * w.terms * kStride;
  const uint8_t* first_chunk = w.codes + first_block * w.chunks * kChunkBytes;
  GroupCursor group(w, first_block, 0);

  for (int64_t left = w.columns; left > 0; left -= kChunkColumns, first_chunk += kChunkBytes) {
    unroll<kChunkColumns / Span>([&](auto s) STOW_LAMBDA {
      constexpr int kFirstQuad = s * Span / 4;
      if (s * Span >= left) return;  // padding past the last group
      const uint8_t* chunk = first_chunk;
      int64_t at = group.at;
      Block* total = totals;
      for (int64_t i = 0; i < count; ++i) {
        if constexpr (s == 0) {
          for (int line = 0; line < Bits; ++line) prefetch(chunk, kCodesAhead + line * kLineBytes);
          prefetch(w.scales, (at << (1 + w.wide_scales)) + kScalesAhead);
        }
        for (int64_t tile = 0;; tile = second) {
          const uint8_t *u = chunk, *a = codes + tile;
          // Loads and addresses that were hoisted out of the loops would not fit in registers.
          asm volatile("" : "+r"(u), "+r"(a));
          const auto weights = [&](auto digit, auto quad, int p)
                                   STOW_LAMBDA { return unpack_digit<Bits, digit, kFirstQuad + quad>(u, p); };
          Ints products[Tile][kParts];
          multiply_span<Bits, Span>(weights, a, kStride, products);
          const auto origins = [&](int p) STOW_LAMBDA { return load_origins(w, at, p); };
          add_span(products, a + Span, kStride, load_scales(w, at), w.zeros, origins, total);
          total += Tile;
          if (2 * Tile <= kStreamTile || tile == second) break;
        }
        chunk += gap * w.chunks * kChunkBytes;
        at += gap * w.groups * kBlockRows;
      }
      group.advance(w, Span);
      codes += span_of_all_tokens;
    });
  }
}

STOW_INLINE bool streams(const Job& job, int64_t tokens) {
  return job.side_by_side && tokens * job.weight.terms <= 2 * kStreamTile;
}

void stream(const Job& job, int64_t first_block, int64_t end_block, int64_t first_token, int64_t end_token) {
  const int64_t tokens = (end_token - first_token) * job.weight.terms;  // a term is multiplied as a token is
  const int64_t tiles = ceil_div(tokens, kStreamTile), tile = ceil_div(tokens, tiles);
  decltype(&stream_blocks<1, 32, 1>) kernel = nullptr;
  choose_bits(job.weight.bits, [&](auto bits) {
    constexpr int kBits = bits;
    choose<8, 16>(job.weight.span, [&](auto span) { kernel = stream_blocks<kBits, span, 1>; });
    if (kernel) return;
    choose<1, 2, 3, 4, kStreamTile>(int(tile), [&](auto size) { kernel = stream_blocks<kBits, 32, size>; });
  });
  const int64_t stride = span_bytes(job.weight.span);
  const uint8_t* codes = job.side_by_side + first_token * job.weight.terms * stride;
  const int64_t gap = ceil_div(end_block - first_block, kStreams);
  for (int64_t block = first_block; block < first_block + gap; ++block) {
    const int64_t count = ceil_div(end_block - block, gap);
    Block totals[kStreams * kFewTokens];
    clear(totals, count * tiles * tile);
    kernel(job, codes, (tokens - tile) * stride, block, gap, count, totals);
    for (int64_t i = 0; i < count; ++i) {
      Block* own = totals + i * tiles * tile;
      for (int64_t t = tile; tiles * tile > tokens && t < tokens; ++t) own[t] = own[t + 1];
      store_outputs(job, block + i * gap, first_token, end_token - first_token, own);
    }
  }
}

}  // namespace
}  // namespace stow
