// What a transformer does between its products. Of `Isa` this needs only kLanes, Ints, Floats and
// load_float16.
#pragma once

#include "../floats.h"
#include "../path.h"

namespace stow {
namespace {
namespace steps {

using Ints = Isa::Ints;
using Floats = Isa::Floats;
constexpr int kLanes = Isa::kLanes, kParts = kCacheLanes / kLanes;
constexpr float kNever = -__builtin_inff();  // the score of a position that a query may not see

STOW_INLINE Floats splat(float value) { return value - Floats{}; }

STOW_INLINE float sum_of(Floats lanes) {
  float sum = 0;
  for (int i = 0; i < kLanes; ++i) sum += lanes[i];
  return sum;
}

// e^x = 2^n e^r, with a Taylor polynomial for the small remainder r. It is exactly 0 far below zero.
STOW_INLINE Floats exponential(Floats x) {
  constexpr float kWhole = 0x1.8p23f;  // adding it leaves the nearest integer in a float's low bits
  const auto vanishes = x < splat(-87);
  x = vanishes ? Floats{} : x > splat(88) ? splat(88) : x;
  const Floats shifted = x * 1.44269504f + kWhole, n = shifted - kWhole;
  const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2, in two parts
  Floats series = r * (1.0f / 720) + 1.0f / 120;
  series = (((series * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f) * r + 1;
  const Floats power = Floats((Ints(shifted) - (0x4b400000 - 127)) << 23);
  return vanishes ? Floats{} : (series * r + 1) * power;
}

void normalize(const float* x, const float* weight, float epsilon, int64_t count, float* out) {
  Floats squares = {};
  int64_t k = 0;
  for (; k + kLanes <= count; k += kLanes) squares += load<Floats>(x + k) * load<Floats>(x + k);
  float sum = sum_of(squares);
  for (; k < count; ++k) sum += x[k] * x[k];
  const float factor = 1 / __builtin_sqrtf(sum / float(count) + epsilon);
  for (k = 0; k < count; ++k) out[k] = x[k] * factor * weight[k];
}

void gate(float* gate, const float* up, int64_t count, bool gelu) {
  // Both are g * sigmoid(linear * g + cubic * g^3).
  const float linear = gelu ? 1.59576912f : 1, cubic = gelu ? 1.59576912f * 0.044715f : 0;
  const auto gated = [&](Floats g, Floats u)
                         STOW_LAMBDA { return g / (1 + exponential(-g * (linear + cubic * g * g))) * u; };
  int64_t k = 0;
  for (; k + kLanes <= count; k += kLanes)
    store(gate + k, gated(load<Floats>(gate + k), load<Floats>(up + k)));
  for (; k < count; ++k) gate[k] = gated(splat(gate[k]), splat(up[k]))[0];
}

void turn(float* __restrict head, const float* __restrict cos, const float* __restrict sin, int64_t size) {
  float* __restrict other = head + size / 2;
  for (int64_t i = 0; i < size / 2; ++i) {
    const float a = head[i], b = other[i];
    head[i] = a * cos[i] - b * sin[i];
    other[i] = b * cos[i] + a * sin[i];
  }
}

STOW_INLINE uint16_t* key_at(const HeadCache& cache, int64_t position) {
  return cache.keys + position / kCacheLanes * kCacheLanes * cache.padded + position % kCacheLanes;
}

STOW_INLINE uint16_t* value_at(const HeadCache& cache, int64_t position, int64_t feature) {
  return cache.values + (position / kPage * cache.padded + feature) * kPage + position % kPage * kCacheLanes;
}

void remember(const HeadCache& cache, int64_t position, const float* key, const float* value) {
  uint16_t halves[2][kLargestHead + kCacheLanes];
  write_floats(halves[0], Type::kFloat16, 0, cache.size, key);
  write_floats(halves[1], Type::kFloat16, 0, cache.size, value);
  std::memset(halves[1] + cache.size, 0, sizeof(uint16_t) * kCacheLanes);
  uint16_t* keys = key_at(cache, position);
  for (int64_t i = 0; i < cache.size; ++i) keys[i * kCacheLanes] = halves[0][i];
  for (int64_t i = 0; i < cache.size; i += kCacheLanes) {
    std::memcpy(value_at(cache, position, i), halves[1] + i, sizeof(uint16_t) * kCacheLanes);
  }
}

// Both of attention's products: sums[r][0..16) = factors[r][k] * halves[k][0..16), summed over `count` k.
// Meanwhile it fetches as many bytes from `soon`, which the next product will read.
template <int Rows, int FactorStride, int SumStride>
STOW_INLINE void multiply(const float* factors, const uint16_t* halves, int64_t count, float* sums,
                          const uint16_t* soon) {
  Floats totals[Rows][kParts] = {};
  for (int64_t k = 0; k < count; ++k) {
    if constexpr (Rows < kMostQueries) __builtin_prefetch(soon + k * kCacheLanes);
    Floats values[kParts];
    unroll<kParts>([&](auto p)
                       STOW_LAMBDA { values[p] = Isa::load_float16(halves + k * kCacheLanes + p * kLanes); });
    unroll<Rows>([&](auto r) STOW_LAMBDA {
      const Floats factor = splat(factors[r * FactorStride + k]);
      unroll<kParts>([&](auto p) STOW_LAMBDA { totals[r][p] += factor * values[p]; });
    });
  }
  unroll<Rows * kParts>([&](auto i) STOW_LAMBDA {
    store(sums + i / kParts * SumStride + i % kParts * kLanes, totals[i / kParts][i % kParts]);
  });
}

// Turns the scores of positions [first, first + count) into weights. It is never inlined, so that it rounds
// in the same places for any number of queries.
__attribute__((noinline)) void weigh(const Query& query, float* scores, int64_t first, int64_t count,
                                     Softmax& out) {
  for (int64_t i = 0; i < smaller(count, query.first - first); ++i) scores[i] = kNever;
  for (int64_t i = count; i > 0 && first + i > query.last + 1; --i) scores[i - 1] = kNever;
  Floats peaks = splat(-FLT_MAX), totals = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats some = load<Floats>(scores + i);
    peaks = some > peaks ? some : peaks;
  }
  float peak = peaks[0];
  for (int i = 1; i < kLanes; ++i) peak = peaks[i] > peak ? peaks[i] : peak;
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats weights = exponential(load<Floats>(scores + i) - peak);
    store(scores + i, weights);
    totals += weights;
  }
  out.peak = peak;
  out.total = sum_of(totals);
}

template <int Rows>
void attend_rows(const HeadCache& cache, const Query* queries, int64_t page, Softmax* out) {
  const int64_t next_page = (page + 1) * kPage, end = smaller(next_page, queries[Rows - 1].last + 1);
  const int64_t first = page > queries[0].first / kPage ? page * kPage : queries[0].first & -kCacheLanes;
  const int64_t count = ceil_div(end - first, kCacheLanes) * kCacheLanes;
  alignas(64) float features[Rows][kLargestHead], scores[Rows][kPage];
  for (int r = 0; r < Rows; ++r) {
    for (int64_t i = 0; i < cache.size; ++i) features[r][i] = queries[r].features[i] * cache.scaling;
  }
  for (int64_t i = 0; i < count; i += kCacheLanes) {
    const uint16_t* keys = key_at(cache, first + i);
    multiply<Rows, kLargestHead, kPage>(features[0], keys, cache.size, scores[0] + i,
                                        cache.values + (keys - cache.keys));
  }
  for (int r = 0; r < Rows; ++r) weigh(queries[r], scores[r], first, count, out[r]);
  for (int64_t i = 0; i < cache.padded; i += kCacheLanes) {
    multiply<Rows, kPage, sizeof(Softmax) / sizeof(float)>(
        scores[0], value_at(cache, first, i), end - first, out->mixed + i,
        end == next_page ? key_at(cache, next_page) + i * kPage : cache.keys);
  }
}

// The queries are in the order of their positions, and at least one sees into the page.
void attend(const HeadCache& cache, const Query* queries, int count, int64_t page, Softmax* out) {
  choose<1, 2, 3, 4, 5, 6>(count, [&](auto rows) { attend_rows<rows>(cache, queries, page, out); });
}

// A softmax over no position leaves the other exactly as it was.
void join(Softmax& __restrict all, const Softmax& __restrict page, int64_t size) {
  const float peak = page.peak > all.peak ? page.peak : all.peak;
  const Floats shares = exponential(Floats{all.peak, page.peak} - peak);
  for (int64_t i = 0; i < size; i += kLanes) {
    store(all.mixed + i, load<Floats>(all.mixed + i) * shares[0] + load<Floats>(page.mixed + i) * shares[1]);
  }
  all.total = all.total * shares[0] + page.total * shares[1];
  all.peak = peak;
}

}  // namespace steps

constexpr Steps kSteps = {steps::normalize, steps::gate,   steps::turn,
                          steps::remember,  steps::attend, steps::join};

}  // namespace
}  // namespace stow
