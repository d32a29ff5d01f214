// AMX: one instruction multiplies a span of a whole block by 16 tokens. A panel's span already has the layout
// of its operand. Everything else is the VNNI path's, whose results these equal to the last bit.
#include "avx512_vnni.h"
#include "simd/blocked.h"

namespace stow {
namespace {

// A tile register is given a shape once. There are two of each kind, so that two spans can be under way.
constexpr int kTokens = 16;
constexpr int kSumsTile = 0, kTokensTile = 2, kWeightsTile = 4;

struct alignas(64) Shapes {
  uint8_t palette = 1, reserved[15] = {};
  uint16_t row_bytes[16] = {kLineBytes, kLineBytes, kChunkColumns, kChunkColumns, kLineBytes, kLineBytes};
  uint8_t rows[16] = {kTokens, kTokens, kTokens, kTokens, kChunkQuads, kChunkQuads};
};
constexpr Shapes kShapes;

#if defined(STOW_EMULATE_AVX512)  // Intel's description of each instruction, for tests on other CPUs
thread_local Shapes shapes;
thread_local uint8_t tiles[8][16][kLineBytes];

void configure_tiles() { shapes = kShapes; }
void release_tiles() { std::memset(shapes.rows, 0, sizeof shapes.rows); }

template <int Tile>
void load_tile(const void* from, int64_t stride) {
  for (int r = 0; r < shapes.rows[Tile]; ++r) {
    std::memcpy(tiles[Tile][r], static_cast<const uint8_t*>(from) + r * stride, shapes.row_bytes[Tile]);
  }
}

template <int Sums, int Signed, int Unsigned>
void multiply_tiles(void* to) {
  for (int m = 0; m < shapes.rows[Sums]; ++m) {
    for (int n = 0; n < shapes.row_bytes[Sums] / 4; ++n) {
      int32_t sum = 0;
      for (int k = 0; k < shapes.row_bytes[Signed]; ++k) {
        sum += int8_t(tiles[Signed][m][k]) * tiles[Unsigned][k / 4][4 * n + k % 4];
      }
      store(static_cast<uint8_t*>(to) + m * kLineBytes + 4 * n, sum);
    }
  }
}
#else  // GCC's intrinsics don't tell the compiler which memory they use
void configure_tiles() { asm volatile("ldtilecfg %0" ::"m"(kShapes)); }
void release_tiles() { asm volatile("tilerelease"); }

template <int Tile>
STOW_INLINE void load_tile(const void* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(Tile) : "memory");
}

template <int Sums, int Signed, int Unsigned>
STOW_INLINE void multiply_tiles(void* to) {
  asm volatile("tilezero %%tmm%c0" ::"i"(Sums));
  asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(Signed), "i"(Unsigned));
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(int64_t{kLineBytes}), "i"(Sums) : "memory");
}
#endif

// The vector units scale a span's sums two spans later, when they have long been stored.
void multiply_sixteen(const Panel<1>& panel, const uint8_t* codes, int64_t stride, Block* totals,
                      Lookahead& lookahead) {
  constexpr int kDelay = 2, kBytes = span_bytes(kChunkColumns);
  Ints products[2 * kDelay][kTokens][kParts];
  const int64_t spans = panel.spans;
  for (int64_t first = 0; first < spans + kDelay; first += 2) {
    unroll<2>([&](auto i) STOW_LAMBDA {
      if (const int64_t s = first + i; s < spans) {
        lookahead.step();
        load_tile<kTokensTile + i>(codes + s * kBytes, stride);
        load_tile<kWeightsTile + i>(panel.quads[s * kChunkQuads], kLineBytes);
        multiply_tiles<kSumsTile + i, kTokensTile + i, kWeightsTile + i>(products[s % (2 * kDelay)]);
      }
      if (const int64_t s = first + i - kDelay; s >= 0 && s < spans) {
        add_panel_span(products[s % (2 * kDelay)], panel, s, codes + s * kBytes + kChunkColumns, stride,
                       totals);
      }
    });
  }
}

struct MatrixTiles {
  static constexpr int kSize = kTokens;

  template <int Bits>
  static void multiply(Panel<1>& panel, int, const uint8_t* codes, int64_t stride, int64_t tokens,
                       Block* totals, Lookahead& lookahead) {
    for (; tokens >= kTokens; tokens -= kTokens, codes += kTokens * stride, totals += kTokens) {
      multiply_sixteen(panel, codes, stride, totals, lookahead);
    }
    multiply_panel<tile_bits(Bits), kChunkColumns>(panel, codes, stride, tokens, totals, lookahead);
  }
};

}  // namespace

void multiply_with_amx(const Job& job, int64_t first_block, int64_t end_block, int64_t first_token,
                       int64_t end_token) {
  configure_tiles();  // other libraries on this thread have shapes of their own
  blocked<MatrixTiles>(job, first_block, end_block, first_token, end_token);
  release_tiles();
}

}  // namespace stow
