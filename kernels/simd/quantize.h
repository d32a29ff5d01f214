// Rounding a token to int8.
#pragma once

#include <utility>

#include "../rotation.h"
#include "common.h"

namespace stow {
namespace {

// Floats of one sign are ordered as their bits are, with NaN beyond infinity. So the largest signed and
// the largest unsigned bit pattern are the token's two extremes, or a NaN if it has one.
Grid find_grid(const float* x, int64_t count) {
  int32_t most_positive = 0;
  uint32_t most_negative = bits_of(-0.0f);
  for (int64_t k = 0; k < count; ++k) {
    const uint32_t bits = bits_of(x[k]);
    most_positive = int32_t(bits) > most_positive ? int32_t(bits) : most_positive;
    most_negative = bits > most_negative ? bits : most_negative;
  }
  const float low = float_of(most_negative), high = float_of(uint32_t(most_positive));
  return choose_grid(low, high, low != low || high != high);
}

template <int Span>
void sum_spans(const uint8_t* codes, int64_t spans, uint8_t flip, int32_t zero, float* __restrict sums) {
  for (int64_t s = 0; s < spans; ++s) {
    // Eight bytes at a time: add neighbours into 16-bit fields, then add the fields by multiplying.
    uint64_t fields = 0;
    for (int k = 0; k < Span; k += 8) {
      const uint64_t bytes = load<uint64_t>(codes + s * Span + k) ^ (flip * 0x0101010101010101u);
      fields += (bytes & 0x00ff00ff00ff00ffu) + (bytes >> 8 & 0x00ff00ff00ff00ffu);
    }
    sums[s] = float(int32_t(fields * 0x0001000100010001u >> 48) - Span * (zero + 128));
  }
}

// One step of the transform between lanes that are `Step` apart. A product with 1 or -1 is exact.
template <int Step, size_t... Lane>
STOW_INLINE Floats mix_lanes(Floats x, std::index_sequence<Lane...>) {
  return Floats{x[Lane ^ Step]...} + x * Floats{(Lane & Step ? -1.0f : 1.0f)...};
}

// As `hadamard` does it, with each whole block in registers.
void rotate(const Weight& w, float* x) {
  constexpr int kVectors = kRotationBlock / kLanes;
  static_assert(kRotationBlock == 1 << 6);
  scale_inputs(w, x);
  int64_t left = w.columns;
  for (; left >= kRotationBlock; left -= kRotationBlock, x += kRotationBlock) {
    Floats v[kVectors];
    unroll<kVectors>([&](auto i) STOW_LAMBDA { v[i] = load<Floats>(x + i * kLanes); });
    unroll<6>([&](auto level) STOW_LAMBDA {
      constexpr int kStep = 1 << level, kApart = kStep / kLanes;
      unroll<kVectors>([&](auto i) STOW_LAMBDA {
        if constexpr (kApart == 0) {
          v[i] = mix_lanes<kStep>(v[i], std::make_index_sequence<kLanes>{});
        } else if constexpr (!(i & kApart)) {
          const Floats a = v[i], b = v[i + kApart];
          v[i] = a + b;
          v[i + kApart] = a - b;
        }
      });
    });
    unroll<kVectors>([&](auto i) STOW_LAMBDA { store(x + i * kLanes, v[i] * 0.125f); });
  }
  if (left) hadamard(x, left);
}

void quantize(const Job& job, int64_t token, float* x) {
  const Weight& w = job.weight;
  const int64_t padded = w.chunks * kChunkColumns;
  read_floats(job.x, job.type, token * w.columns, w.columns, x);
  if (w.input_scales) rotate(w, x);
  for (int64_t k = w.columns; k < padded; ++k) x[k] = 0;
  const Grid grid = job.grids[token] = find_grid(x, padded);

  uint8_t* codes = job.codes + token * job.code_stride;
  const float inverse = 1.0f / grid.scale;
  const Ints least = Ints{} + (-128 - grid.zero), most = Ints{} + (127 - grid.zero);
  const int32_t offset = code_offset(job);
  for (int64_t k = 0; k < padded; k += kLanes) {
    Ints steps = Isa::round(load<Floats>(x + k) * inverse);
    steps = steps < least ? least : steps;
    steps = steps > most ? most : steps;
    store(codes + k, Isa::low_bytes(steps + (grid.zero + offset)));
  }

  if (streams(job) || w.zeros || w.bits == 1) {
    choose<8, 16, 32>(w.span, [&](auto span) {
      sum_spans<span>(codes, job.sum_stride, uint8_t(128 - offset), grid.zero,
                      job.sums + token * job.sum_stride);
    });
  }
  // Streaming subtracts the zero in integers, where padding cancels exactly. Panels subtract it in floats.
  if (!streams(job)) std::memset(codes + w.columns, 0, padded - w.columns);
}

}  // namespace
}  // namespace stow
