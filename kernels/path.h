// What a path (one instruction set's kernels) provides, and the work that it is handed.
#pragma once

#include <cfloat>

#include "attention.h"
#include "layout.h"

namespace stow {

// A rounded token is a run of spans. Each is its int8 codes, and then these.
struct SpanFactors {
  float scale;  // of the span's chunk of columns: activation = scale * code
  // Minus the sum of the span's activations. Without zeros all rows have one origin, and it is a factor here.
  float offset;
};

static constexpr int64_t span_bytes(int span) { return span + sizeof(SpanFactors); }

// The scale of a chunk whose largest value has this size. After a NaN or an infinity, all outputs are NaN.
static STOW_INLINE float activation_scale(float largest) {
  const float scale = largest / 127.0f;
  return scale < FLT_MIN ? FLT_MIN : scale <= FLT_MAX ? scale : __builtin_nanf("");
}

constexpr int kFewTokens = 10;  // that a path may multiply straight from the packed bytes

// One call of linear. `quantize` fills `codes`, and `multiply` reads them.
struct Job {
  Weight weight;
  const void* x;
  void* out;
  Type type;         // of x and out
  const void* bias;  // or null
  Type bias_type;
  int64_t tokens;
  uint8_t* codes = nullptr;  // [tokens][terms], `stride` bytes apart
  int64_t stride = 0;
  // For at most kFewTokens terms in all, the same as [spans][tokens][terms], or else null. Their addresses
  // are then constants, which measured 4% faster.
  const uint8_t* side_by_side = nullptr;
};

static STOW_INLINE uint8_t* codes_of(const Job& job, int64_t token, int term = 0) {
  return job.codes + (token * job.weight.terms + term) * job.stride;
}

constexpr int kMostTokens = 256;  // in one call of multiply, where each term counts as a token

// A few tokens are multiplied by this many runs of blocks at once. A core fetches about a quarter more from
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
  // gate = silu(gate) * up, or the same with GELU in its tanh form
  void (*gate)(float* gate, const float* up, int64_t count, bool gelu);
  // Turns one head's features i and i + size / 2 by a position's angles.
  void (*turn)(float* head, const float* cos, const float* sin, int64_t size);
  void (*remember)(const HeadCache& cache, int64_t position, const float* key, const float* value);
  // Each query's softmax over the positions that it sees in one page.
  void (*attend)(const HeadCache& cache, const Query* queries, int count, int64_t page, Softmax* out);
  // Adds a later page's softmax to that of those before it.
  void (*join)(Softmax& all, const Softmax& page, int64_t size);
};

// For lookups, convolutions, and the products of wide codes.
struct FloatRows {
  void (*one)(const Weight& w, int64_t row, float* out);
  void (*block)(const Weight& w, int64_t first_row, float* out);  // all 16 rows, faster than one by one
  float (*dot)(const float* a, const float* b, int64_t count);
};

using Multiply = void(const Job& job, int64_t first_block, int64_t end_block, int64_t first_token,
                      int64_t end_token);

struct Path {
  const char* name;
  // `scratch` has room for a token in float32, padded to whole chunks.
  void (*quantize)(const Job& job, int64_t token, float* scratch);
  Multiply* multiply;
  FloatRows rows;
  Steps steps;
  // A matrix instruction's form of `multiply`, for at least kMatrixTokens tokens and spans of a whole chunk.
  Multiply* multiply_many = nullptr;
};

constexpr int kMatrixTokens = 16;
Multiply multiply_with_amx, multiply_with_i8mm;

extern const Path kScalar, kAvx2, kAvx512, kAvx512Vnni, kNeonDot;
const Path& current_path();

}  // namespace stow
