// The layout of the decoder's cache, and one piece of attention's work.
#pragma once

#include <cstdint>

namespace stow {

constexpr int kCacheLanes = 16;  // values that lie side by side, so that a vector is loaded at once
constexpr int kPage = 128;       // positions that are scored together
constexpr int kMostQueries = 6;  // in one call of attend, as their sums fill the registers
constexpr int kLargestHead = 256;

// One layer's keys and values for one head, in float16. Both are read from start to end.
struct HeadCache {
  uint16_t* keys;        // [positions / 16][padded][16 positions]
  uint16_t* values;      // [positions / kPage][padded / 16][kPage][16 features]
  int64_t size, padded;  // the features of a head, and that rounded up to a multiple of 16
  float scaling;         // of the scores
};

// One head of one token.
struct Query {
  const float* features;
  int64_t first, last;  // the positions that it may see
};

// A query's softmax over some pages, not yet divided by its sum. Each page's is found alone, and they are
// joined in order, so the result does not depend on who found them.
struct alignas(64) Softmax {
  float mixed[kLargestHead];  // the values, weighted by exp(score - peak)
  float peak, total;          // the largest score, and the sum of exp(score - peak)
};

}  // namespace stow
