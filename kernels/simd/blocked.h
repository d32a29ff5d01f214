// Many tokens: unpack a panel of 16 rows into the first-level cache, and run every token past it.
#pragma once

#include "span.h"

namespace stow {
namespace {

constexpr int kPanelBytes = 1 << 14;  // of codes: half of a typical first-level cache

template <int Digits>
struct Panel {
  static constexpr int kColumns = kPanelBytes / kBlockRows / Digits;
  Words quads[kColumns / 4][Digits][kParts];
  Block scales[kColumns / 8], origins[kColumns / 8];  // for each span
  int64_t spans;
  bool has_zeros;
};

template <int Bits>
using PanelFor = Panel<digit_count(Bits)>;

template <int Bits>
void unpack_panel(const Weight& w, int64_t block, int64_t column, PanelFor<Bits>& panel) {
  const int64_t columns = smaller(panel.kColumns, w.columns - column);
  const uint8_t* chunk = w.codes + (block * w.chunks + column / kChunkColumns) * Bits * kLineBytes;
  for (int64_t c = 0; c < ceil_div(columns, kChunkColumns); ++c, chunk += Bits * kLineBytes) {
    unroll<kChunkQuads * digit_count(Bits)>([&](auto i) STOW_LAMBDA {
      constexpr int kQuad = i / digit_count(Bits), kDigit = i % digit_count(Bits);
      for (int p = 0; p < kParts; ++p) {
        panel.quads[c * kChunkQuads + kQuad][kDigit][p] = unpack_digit<Bits, kDigit, kQuad>(chunk, p);
      }
    });
  }

  GroupCursor group(w, block, column);
  const int64_t spans = panel.spans = ceil_div(columns, w.span);
  panel.has_zeros = w.zeros;
  for (int64_t s = 0; s < spans; ++s, group.advance(w, w.span)) {
    prefetch(w.scales, (group.at + panel.kColumns / kChunkColumns * kBlockRows) << (1 + w.wide_scales));
    const Block scales = load_scales(w, group.at);
    for (int p = 0; p < kParts; ++p) panel.scales[s].part[p] = scales.part[p];
    for (int p = 0; w.zeros && p < kParts; ++p) panel.origins[s].part[p] = load_origins(w, group.at, p);
  }
}

// Fetches the next panel's packed codes a little at each span, while this panel is being multiplied.
struct Lookahead {
  const uint8_t* codes;
  int64_t ahead, pace;  // bytes; a step fetches two paces, and a pace is a cache line at most

  STOW_INLINE void step() {
    prefetch(codes, ahead += pace);
    prefetch(codes, ahead += pace);
  }
};

// `add_span`, for a panel's s-th span.
template <int Tokens, int Digits>
STOW_INLINE void add_panel_span(const Ints (&products)[Tokens][kParts], const Panel<Digits>& panel, int64_t s,
                                const uint8_t* factors, int64_t stride, Block* totals) {
  const auto origins = [&](int p) STOW_LAMBDA { return panel.origins[s].part[p]; };
  add_span(products, factors, stride, panel.scales[s], panel.has_zeros, origins, totals);
}

// The innermost loop: a panel times Tokens tokens, with every integer sum in a register.
template <int Bits, int Span, int Tokens>
__attribute__((noinline)) void multiply_tile(const PanelFor<Bits>& panel, const uint8_t* codes,
                                             int64_t stride, Block* totals, Lookahead& lookahead) {
  const int64_t spans = panel.spans;
  Lookahead next = lookahead;
  for (int64_t s = 0; s < spans; ++s, codes += span_bytes(Span)) {
    next.step();
    const auto* quads = panel.quads + s * (Span / 4);
    const auto weights = [&](int digit, int quad, int p) STOW_LAMBDA { return quads[quad][digit][p]; };
    Ints products[Tokens][kParts];
    multiply_span<Bits, Span>(weights, codes, stride, products);
    add_panel_span(products, panel, s, codes + Span, stride, totals);
  }
  lookahead = next;
}

// Unpacked codes are bytes, so most widths share their tiles: only a narrow sum's room differs.
constexpr int tile_bits(int bits) { return Isa::kNarrow && bits > 4 ? bits : 4; }

template <int Bits, int Span>
void multiply_panel(const PanelFor<Bits>& panel, const uint8_t* codes, int64_t stride, int64_t tokens,
                    Block* totals, Lookahead& lookahead) {
  int64_t t = 0;
  const auto tiles_of = [&](auto size) {
    for (; t + size <= tokens; t += size) {
      multiply_tile<Bits, Span, size>(panel, codes + t * stride, stride, totals + t, lookahead);
    }
  };
  // Wide codes need registers for two kinds of sum.
  tiles_of(Constant<(Bits > 4 ? 4 : Isa::kTileTokens)>{});
  if constexpr (Span == kChunkColumns) tiles_of(Constant<2>{});
  tiles_of(Constant<1>{});
}

// How a panel is multiplied. A path that has a matrix instruction gives `blocked` a struct of its own.
struct VectorTiles {
  static constexpr int kSize = Isa::kTileTokens;

  template <int Bits>
  static void multiply(PanelFor<Bits>& panel, int span, const uint8_t* codes, int64_t stride, int64_t tokens,
                       Block* totals, Lookahead& lookahead) {
    choose<8, 16, 32>(span, [&](auto size) {
      multiply_panel<tile_bits(Bits), size>(panel, codes, stride, tokens, totals, lookahead);
    });
  }
};

template <class Tiles, int Bits>
void multiply_block(const Job& job, int64_t block, int64_t first_token, int64_t end_token) {
  const Weight& w = job.weight;
  const int64_t tokens = (end_token - first_token) * w.terms;  // a term is multiplied as a token is
  PanelFor<Bits> panel;
  Block totals[kMostTokens];
  clear(totals, tokens);
  const int64_t pace = smaller(ceil_div(Bits * w.span, ceil_div(tokens, Tiles::kSize)), kLineBytes);

  for (int64_t column = 0; column < w.columns; column += panel.kColumns) {
    const uint8_t* codes = codes_of(job, first_token) + column / w.span * span_bytes(w.span);
    const uint8_t* packed = w.codes + (block * w.chunks + column / kChunkColumns) * Bits * kLineBytes;
    const int64_t chunks = smaller(panel.kColumns / kChunkColumns, w.chunks - column / kChunkColumns);
    Lookahead lookahead = {packed, chunks * Bits * kLineBytes, pace};
    unpack_panel<Bits>(w, block, column, panel);
    Tiles::template multiply<Bits>(panel, w.span, codes, job.stride, tokens, totals, lookahead);
  }
  store_outputs(job, block, first_token, end_token - first_token, totals);
}

template <class Tiles>
void blocked(const Job& job, int64_t first_block, int64_t end_block, int64_t first_token, int64_t end_token) {
  choose_bits(job.weight.bits, [&](auto bits) {
    for (int64_t block = first_block; block < end_block; ++block) {
      multiply_block<Tiles, bits>(job, block, first_token, end_token);
    }
  });
}

}  // namespace
}  // namespace stow
