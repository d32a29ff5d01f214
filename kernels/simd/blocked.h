// Many tokens: unpack a panel of 16 rows into the first-level cache, and run every token past it.
//
// With signed weight codes q and activation codes a, a row's output is
//   sum scale * q * a  -  zero * sum scale * q  -  sum scale * weight_zero * (a - zero).
// The middle sum is the first one for a token of all ones, so it is computed as one.
#pragma once

#include "common.h"

namespace stow {
namespace {

constexpr int kPanelColumns = 1024;  // 16 KB of codes, half of a typical first-level cache

// A step is the run of columns that is summed in integers before it is scaled.
struct Panel {
  Words quads[kPanelColumns / 4][kParts];
  Block scales[kPanelColumns / 8];  // for each step
  int64_t steps;
};

// Narrow sums hold 16 products of 255 by 8, so wider codes get shorter steps. Beyond 6 bits it is
// faster to make two passes, over digits from -8 to 8: q = 16 * high + low.
enum class Digit { kWhole, kHigh, kLow };
constexpr bool has_two_digits(int bits) { return Isa::kNarrow && bits > 6; }
constexpr int longest_step(int bits) { return Isa::kNarrow && (bits == 5 || bits == 6) ? 512 >> bits : 32; }

template <int Bits, Digit Which>
void unpack_codes(const uint8_t* chunk, int64_t chunks, Panel& panel) {
  for (int64_t c = 0; c < chunks; ++c, chunk += Bits * kLineBytes) {
    unroll<kChunkQuads>([&](auto j) STOW_LAMBDA {
      for (int p = 0; p < kParts; ++p) {
        const Words u = extract<j * Bits, Bits, Words>(chunk + p * sizeof(Words));
        Bytes q;
        if constexpr (Which == Digit::kWhole) {
          q = Bytes(u) - uint8_t(1 << (Bits - 1));
        } else if constexpr (Which == Digit::kLow) {
          q = Bytes((u & each_byte(15)) ^ each_byte(8)) - 8;
        } else {
          q = Bytes((u >> 4 & each_byte(15)) + (u >> 3 & each_byte(1))) - uint8_t(1 << (Bits - 5));
        }
        panel.quads[c * kChunkQuads + j][p] = Words(q);
      }
    });
  }
}

void unpack_panel(const Weight& w, int64_t block, int64_t column, int step, Digit digit, Panel& panel) {
  const int64_t columns = smaller(kPanelColumns, w.columns - column);
  const uint8_t* chunk = w.codes + (block * w.chunks + column / kChunkColumns) * w.bits * kLineBytes;
  const int64_t chunks = ceil_div(columns, kChunkColumns);
  choose_bits(w.bits, [&](auto bits) {
    if constexpr (has_two_digits(bits)) {
      (digit == Digit::kHigh ? unpack_codes<bits, Digit::kHigh>
                             : unpack_codes<bits, Digit::kLow>)(chunk, chunks, panel);
    } else {
      unpack_codes<bits, Digit::kWhole>(chunk, chunks, panel);
    }
  });

  const float place = digit == Digit::kHigh ? 16 : 1;
  GroupCursor group(w, block, column);
  const int64_t steps = panel.steps = ceil_div(columns, step);
  for (int64_t s = 0; s < steps; ++s, group.advance(w, step)) {
    prefetch(w.scales, (group.at + kPanelColumns / kChunkColumns * kBlockRows) << (1 + w.wide_scales));
    const Block scales = load_scales(w, group.at);
    for (int p = 0; p < kParts; ++p) panel.scales[s].part[p] = scales.part[p] * place;
  }
}

// Fetches the next panel's packed codes a little at each step, while this panel is being multiplied.
struct Lookahead {
  const uint8_t* codes;
  int64_t ahead, pace;  // bytes; a step fetches two paces, and a pace is a cache line at most

  STOW_INLINE void step() {
    prefetch(codes, ahead += pace);
    prefetch(codes, ahead += pace);
  }
};

// The innermost loop: a panel times Tokens tokens, with every integer sum in a register.
template <int Quads, int Tokens>
__attribute__((noinline)) void multiply_tile(const Panel& panel, const uint8_t* codes, int64_t stride,
                                             Block* totals, Lookahead& lookahead) {
  const int64_t steps = panel.steps;
  Lookahead next = lookahead;
  for (int64_t s = 0; s < steps; ++s, codes += 4 * Quads) {
    next.step();
    Sum sums[Tokens][kParts] = {};
    unroll<Quads>([&](auto j) STOW_LAMBDA {
      Words q[kParts];
      unroll<kParts>([&](auto p) STOW_LAMBDA {
        q[p] = panel.quads[s * Quads + j][p];
        Isa::pin(q[p]);
      });
      unroll<Tokens>([&](auto t) STOW_LAMBDA {
        const Words a = broadcast_quad(codes + t * stride + 4 * j);
        unroll<kParts>([&](auto p) STOW_LAMBDA {
          sums[t][p] = Isa::dot_signed(sums[t][p], q[p], a);
          Isa::pin(sums[t][p]);
        });
      });
    });
    unroll<kParts>([&](auto p) STOW_LAMBDA {
      const Floats scales = panel.scales[s].part[p];
      unroll<Tokens>([&](auto t)
                         STOW_LAMBDA { totals[t].part[p] += to_floats(Isa::widen(sums[t][p])) * scales; });
    });
  }
  lookahead = next;
}

// Calls f(first token, tile size) to cover `tokens` with the largest tiles that fit.
template <class F>
STOW_INLINE void for_tiles(int64_t tokens, F&& f) {
  int64_t t = 0;
  for (; t + Isa::kTileTokens <= tokens; t += Isa::kTileTokens)
    f(t, std::integral_constant<int, Isa::kTileTokens>{});
  for (; t + 2 <= tokens; t += 2) f(t, std::integral_constant<int, 2>{});
  if (t < tokens) f(t, std::integral_constant<int, 1>{});
}

// Subtracts scale * weight_zero * sum (a - zero) for the panel's spans. It reuses the panel's memory.
void subtract_zeros(const Job& job, int64_t block, int64_t column, int64_t first_token, int64_t tokens,
                    Panel& panel, Block* totals) {
  const Weight& w = job.weight;
  const int64_t spans = ceil_div(smaller(kPanelColumns, w.columns - column), w.span);
  GroupCursor group(w, block, column);
  for (int64_t s = 0; s < spans; ++s, group.advance(w, w.span)) {
    const Block scales = load_scales(w, group.at), zeros = load_origins(w, group.at, 0, -0.5f);
    for (int p = 0; p < kParts; ++p) panel.scales[s].part[p] = scales.part[p] * zeros.part[p];
  }
  const float* sums = job.sums + first_token * job.sum_stride + column / w.span;
  for_tiles(tokens, [&](int64_t first, auto size) STOW_LAMBDA {
    Block shifts[size] = {};
    for (int64_t s = 0; s < spans; ++s) {
      unroll<size>([&](auto t) STOW_LAMBDA {
        const float sum = sums[(first + t) * job.sum_stride + s];
        for (int p = 0; p < kParts; ++p) shifts[t].part[p] += panel.scales[s].part[p] * sum;
      });
    }
    unroll<size>([&](auto t) STOW_LAMBDA {
      for (int p = 0; p < kParts; ++p) totals[first + t].part[p] -= shifts[t].part[p];
    });
  });
}

template <int Step>
void multiply_block(const Job& job, int64_t block, int64_t first_token, int64_t tokens) {
  const Weight& w = job.weight;
  Panel panel;
  Block totals[kMostTokens], row_sums = {};
  std::memset(totals, 0, tokens * sizeof(Block));
  const int64_t tiles = (1 + ceil_div(tokens, Isa::kTileTokens)) * (has_two_digits(w.bits) ? 2 : 1);
  const int64_t pace = smaller(ceil_div(w.bits * Step, tiles), kLineBytes);

  for (int64_t column = 0; column < w.columns; column += kPanelColumns) {
    const uint8_t* codes = job.codes + first_token * job.code_stride + column;
    const uint8_t* ones = job.codes + job.tokens * job.code_stride + column;
    const uint8_t* packed = w.codes + (block * w.chunks + column / kChunkColumns) * w.bits * kLineBytes;
    const int64_t chunks = smaller(kPanelColumns / kChunkColumns, w.chunks - column / kChunkColumns);
    Lookahead lookahead = {packed, chunks * w.bits * kLineBytes, pace};
    const auto pass = [&](Digit digit) {
      unpack_panel(w, block, column, Step, digit, panel);
      multiply_tile<Step / 4, 1>(panel, ones, 0, &row_sums, lookahead);
      for_tiles(tokens, [&](int64_t first, auto size) {
        multiply_tile<Step / 4, size>(panel, codes + first * job.code_stride, job.code_stride, totals + first,
                                      lookahead);
      });
    };
    if (has_two_digits(w.bits)) pass(Digit::kHigh);
    pass(has_two_digits(w.bits) ? Digit::kLow : Digit::kWhole);
    if (w.zeros || w.bits == 1) subtract_zeros(job, block, column, first_token, tokens, panel, totals);
  }

  const Grid* grids = job.grids + first_token;
  const int32_t offset = code_offset(job);
  store_outputs(job, block, first_token, tokens, [&](int64_t t, int p) STOW_LAMBDA {
    return totals[t].part[p] - row_sums.part[p] * float(grids[t].zero + offset);
  });
}

void blocked(const Job& job, int64_t first_block, int64_t end_block, int64_t first_token, int64_t end_token) {
  choose<8, 16, 32>(int(smaller(job.weight.span, longest_step(job.weight.bits))), [&](auto step) {
    for (int64_t block = first_block; block < end_block; ++block) {
      multiply_block<step>(job, block, first_token, end_token - first_token);
    }
  });
}

}  // namespace
}  // namespace stow
