// What a path (one instruction set's kernels) provides, and the work that it is handed.
#pragma once

#include <cfloat>

#include "attention.h"
#include "layout.h"

namespace stow {

// One token's int8 grid: activation = scale * (code - zero).
struct Grid {
  float scale;  // NaN if the token holds a NaN or an infinity, which makes all its outputs NaN
  int32_t zero;
};

// One call of linear. `quantize` fills the token arrays, and `multiply` reads them.
struct Job {
  Weight weight;
  const void* x;
  void* out;
  Type type;         // of x and out
  const void* bias;  // or null
  Type bias_type;
  int64_t tokens;
  Grid* grids = nullptr;  // [tokens]
  uint8_t* codes =
      nullptr;            // [tokens + 1][code_stride]; the extra row is 1 in every real column, and 0 after
  float* sums = nullptr;  // [tokens][sum_stride]: the sum of code - zero over each span of columns
  int64_t code_stride = 0, sum_stride = 0;
};

constexpr int kMostTokens = 256;  // in one call of multiply

// A single token is multiplied by this many runs of blocks at once. A core fetches about a quarter more from
// four places than from one, because its prefetcher stops at every page. More streams measured slower.
constexpr int kStreams = 4;

static STOW_INLINE void prefetch_bytes(const void* from, int64_t count) {
  const uintptr_t start = reinterpret_cast<uintptr_t>(from);
  for (int64_t i = 0; i < count; i += kLineBytes)
    __builtin_prefetch(reinterpret_cast<const void*>(start + i));
}

// What a transformer does between its products, in float32.
struct Steps {
  // out = x / rms(x) * weight. They may be the same array.
  void (*normalize)(const float* x, const float* weight, float epsilon, int64_t count, float* out);
  // gate = silu(gate) * up
  void (*gate)(float* gate, const float* up, int64_t count);
  // Turns one head's features i and i + size / 2 by a position's angles.
  void (*turn)(float* head, const float* cos, const float* sin, int64_t size);
  void (*remember)(const HeadCache& cache, int64_t position, const float* key, const float* value);
  void (*attend)(const HeadCache& cache, Query* queries, int count, int64_t first, int64_t end);
};

struct Path {
  const char* name;
  // `scratch` has room for a token in float32, padded to whole chunks.
  void (*quantize)(const Job& job, int64_t token, float* scratch);
  void (*multiply)(const Job& job, int64_t first_block, int64_t end_block, int64_t first_token,
                   int64_t end_token);
  Steps steps;
};

extern const Path kScalar, kAvx2, kAvx512, kAvx512Vnni, kNeonDot;
const Path& current_path();

// torchao's choice of grid, step for step. `low` and `high` are the token's range, widened to hold 0.
static inline Grid choose_grid(float low, float high, bool has_nan) {
  float scale = (high - low) / 255.0f;
  if (has_nan || scale > FLT_MAX) return {__builtin_nanf(""), 0};
  if (scale < FLT_MIN) scale = FLT_MIN;
  return {scale, int32_t(smaller(-128 - int32_t(__builtin_rintf(low / scale)), 127))};
}

}  // namespace stow
