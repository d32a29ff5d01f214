// NEON with the matrix extension: one instruction multiplies eight columns of two rows by two tokens, which
// is twice a dot product's work. Everything else is the dot product path's, whose results these equal.
#include "neon.h"
#include "simd/blocked.h"

namespace stow {
namespace {

constexpr int kTokens = 4;

// Turns each two quads of four rows into eight columns of the first two rows, and then of the other two.
void pair_rows(Panel<1>& panel) {
  for (int64_t j = 0; j < panel.spans * kChunkQuads; j += 2) {
    for (int p = 0; p < kParts; ++p) {
      Words &first = panel.quads[j][0][p], &second = panel.quads[j + 1][0][p];
      const uint32x4x2_t zipped = vzipq_u32(uint32x4_t(first), uint32x4_t(second));
      first = Words(zipped.val[0]);
      second = Words(zipped.val[1]);
    }
  }
}

void multiply_four(const Panel<1>& panel, const uint8_t* codes, int64_t stride, Block* totals,
                   Lookahead& lookahead) {
  for (int64_t s = 0; s < panel.spans; ++s, codes += span_bytes(kChunkColumns)) {
    lookahead.step();
    // For each pair of tokens and pair of rows: the first token's two sums, and then the second's.
    int32x4_t sums[kTokens / 2][2 * kParts] = {};
    unroll<kChunkQuads / 2>([&](auto j) STOW_LAMBDA {
      unroll<kTokens / 2>([&](auto pair) STOW_LAMBDA {
        const uint8_t* first = codes + 2 * pair * stride + 8 * j;
        const int8x16_t a = vcombine_s8(load<int8x8_t>(first), load<int8x8_t>(first + stride));
        unroll<2 * kParts>([&](auto rows) STOW_LAMBDA {
          const Words u = panel.quads[s * kChunkQuads + 2 * j + rows % 2][0][rows / 2];
          sums[pair][rows] = vmmlaq_s32(sums[pair][rows], a, int8x16_t(u));
        });
      });
    });
    Ints products[kTokens][kParts];
    unroll<kTokens / 2 * kParts>([&](auto i) STOW_LAMBDA {
      constexpr int kPair = i / kParts, p = i % kParts;
      const int64x2_t low = int64x2_t(sums[kPair][2 * p]), high = int64x2_t(sums[kPair][2 * p + 1]);
      products[2 * kPair][p] = Ints(vzip1q_s64(low, high));
      products[2 * kPair + 1][p] = Ints(vzip2q_s64(low, high));
    });
    add_panel_span(products, panel, s, codes + kChunkColumns, stride, totals);
  }
}

struct MatrixTiles {
  static constexpr int kSize = kTokens;

  template <int Bits>
  static void multiply(Panel<1>& panel, int, const uint8_t* codes, int64_t stride, int64_t tokens,
                       Block* totals, Lookahead& lookahead) {
    const int64_t odd = tokens % kTokens;  // these need the panel as it was unpacked
    multiply_panel<tile_bits(Bits), kChunkColumns>(panel, codes, stride, odd, totals, lookahead);
    pair_rows(panel);
    for (int64_t t = odd; t < tokens; t += kTokens) {
      multiply_four(panel, codes + t * stride, stride, totals + t, lookahead);
    }
  }
};

}  // namespace

void multiply_with_i8mm(const Job& job, int64_t first_block, int64_t end_block, int64_t first_token,
                        int64_t end_token) {
  blocked<MatrixTiles>(job, first_block, end_block, first_token, end_token);
}

}  // namespace stow
