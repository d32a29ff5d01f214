// Rows of a weight as floats, and products with them. These are plain loops, which the compiler vectorizes
// for the path that includes them.
#pragma once

#include "../path.h"
#include "../rotation.h"

namespace stow {
namespace {

// Each row gets this many columns at a time. With fewer, the rows would evict each other from the cache.
constexpr int kStrip = 512;

template <int Span, int HighBytes>
STOW_INLINE void scale_span(const uint8_t* __restrict codes, Group group, float* __restrict out) {
#pragma GCC unroll 1  // or it is unrolled before it can be vectorized
  for (int k = 0; k < Span; ++k) {
    const int code = HighBytes ? codes[k] | codes[k + HighBytes] << 8 : codes[k];
    out[k] = group.scale * (float(code) - group.origin);
  }
}

template <int Span, bool IsWide, int Rows>
void dequantize_rows(const Weight w, int64_t row, float* out) {
  constexpr int kHighBytes = IsWide * Rows * kChunkColumns;  // how far they lie from the low ones
  decltype(&unpack_chunk<1, Rows>) unpack = nullptr;
  choose_bits(w.bits - 8 * IsWide, [&](auto bits) { unpack = unpack_chunk<bits + 8 * IsWide, Rows>; });
  const uint8_t* chunk = codes_of_row(w, row);
  alignas(kLineBytes) uint8_t codes[kStrip / kChunkColumns][Rows * kChunkColumns + kHighBytes];
  Group groups[kStrip / Span][Rows];
  for (int64_t first = 0, group = 0; first < w.columns; first += kStrip) {
    const unsigned count = unsigned(smaller(kStrip, w.columns - first)), whole = count / Span * Span;
    for (unsigned k = 0; k < count; k += Span) {
      if (k % kChunkColumns == 0) {
        unpack(chunk, codes[k / kChunkColumns]);
        chunk += w.bits * kLineBytes;
      }
      group += first + k == (group + 1) * w.group_size;
      for (int r = 0; r < Rows; ++r) groups[k / Span][r] = group_at(w, row, group, r);
    }
    for (int r = 0; r < Rows; ++r) {
      const auto scale = [&](unsigned k, float* to) STOW_LAMBDA {
        const uint8_t* own = codes[k / kChunkColumns] + r * kChunkColumns + k % kChunkColumns;
        scale_span<Span, kHighBytes>(own, groups[k / Span][r], to);
      };
      float *to = out + r * w.columns + first, last[Span];
      for (unsigned k = 0; k < whole; k += Span) scale(k, to + k);
      if (whole == count) continue;
      scale(whole, last);
      std::memcpy(to + whole, last, (count - whole) * sizeof(float));
    }
  }
}

template <int Rows>
void dequantize(const Weight& w, int64_t row, float* out) {
  choose<8, 16, 32>(w.span, [&](auto span) {
    (is_wide(w) ? dequantize_rows<span, true, Rows> : dequantize_rows<span, false, Rows>)(w, row, out);
  });
  asm("" ::: "memory");  // the products above are rounded before they are added
  for (int r = 0; w.input_scales && r < Rows; ++r, out += w.columns) {
    hadamard(out, w.columns);
    scale_inputs(w, out);
  }
}

float float_dot(const float* a, const float* b, int64_t count) {
  using Floats = Isa::Floats;
  constexpr int kSums = 4, kStep = kSums * Isa::kLanes;  // several sums, so that none waits for the last
  Floats sums[kSums] = {};
  int64_t k = 0;
  for (; k + kStep <= count; k += kStep) {
    unroll<kSums>([&](auto i) STOW_LAMBDA {
      sums[i] += load<Floats>(a + k + i * Isa::kLanes) * load<Floats>(b + k + i * Isa::kLanes);
    });
  }
  const Floats lanes = sums[0] + sums[1] + (sums[2] + sums[3]);
  float sum = 0;
  for (int i = 0; i < Isa::kLanes; ++i) sum += lanes[i];
  for (; k < count; ++k) sum += a[k] * b[k];
  return sum;
}

constexpr FloatRows kFloatRows = {dequantize<1>, dequantize<kBlockRows>, float_dot};

}  // namespace
}  // namespace stow
