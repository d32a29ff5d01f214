// Rounding a token to int8, a chunk of columns at a time.
#pragma once

#include <utility>

#include "../rotation.h"
#include "span.h"

namespace stow {
namespace {

template <int Step, class Vector, size_t... Lane>
STOW_INLINE Vector swap_lanes(Vector x, std::index_sequence<Lane...>) {
  return Vector{x[Lane ^ Step]...};
}

// Floats without their signs are ordered as their bits are, with NaN beyond infinity.
STOW_INLINE float largest_size(const float* chunk) {
  Ints most = {};
  const auto include = [&](Ints sizes) STOW_LAMBDA { most = sizes > most ? sizes : most; };
  for (int k = 0; k < kChunkColumns; k += kLanes) include(load<Ints>(chunk + k) & 0x7fffffff);
  unroll<__builtin_ctz(kLanes)>([&](auto level) STOW_LAMBDA {
    include(swap_lanes<1 << level>(most, std::make_index_sequence<kLanes>{}));
  });
  return float_of(uint32_t(most[0]));
}

// Eight bytes at a time: add neighbours into 16-bit fields, then add the fields by multiplying.
template <int Span>
STOW_INLINE int32_t sum_codes(const uint8_t* codes) {
  uint64_t fields = 0;
  for (int k = 0; k < Span; k += 8) {
    const uint64_t bytes = load<uint64_t>(codes + k) ^ 0x8080808080808080u;  // each plus 128
    fields += (bytes & 0x00ff00ff00ff00ffu) + (bytes >> 8 & 0x00ff00ff00ff00ffu);
  }
  return int32_t(fields * 0x0001000100010001u >> 48) - Span * 128;
}

// Writes the codes of a token's chunks, and leaves in x what they don't hold.
template <int Span>
void round_chunks(const Weight& w, float* x, uint8_t* out) {
  const float origin = w.zeros ? 1 : default_origin(w.bits) - code_shift(w.bits);
  const bool has_terms = w.terms > 1;
  for (const float* end = x + w.chunks * kChunkColumns; x < end; x += kChunkColumns) {
    const float scale = activation_scale(largest_size(x)), inverse = 1.0f / scale;
    uint8_t codes[kChunkColumns];
    for (int k = 0; k < kChunkColumns; k += kLanes) {
      const Ints rounded = Isa::round(load<Floats>(x + k) * inverse);
      store(codes + k, Isa::low_bytes(rounded));
      if (has_terms) store(x + k, load<Floats>(x + k) - to_floats(rounded) * scale);
    }
    for (int k = 0; k < kChunkColumns; k += Span, out += span_bytes(Span)) {
      for (int i = 0; i < Span; i += 8) store(out + i, load<uint64_t>(codes + k + i));
      store(out + Span, SpanFactors{scale, -origin * float(sum_codes<Span>(codes + k)) * scale});
    }
  }
}

// One step of the transform between lanes that are `Step` apart. A product with 1 or -1 is exact.
template <int Step, size_t... Lane>
STOW_INLINE Floats mix_lanes(Floats x, std::index_sequence<Lane...> lanes) {
  return swap_lanes<Step>(x, lanes) + x * Floats{(Lane & Step ? -1.0f : 1.0f)...};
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
  for (int term = 0; term < w.terms; ++term) {
    choose<8, 16, 32>(w.span, [&](auto span) { round_chunks<span>(w, x, codes_of(job, token, term)); });
  }
}

}  // namespace
}  // namespace stow
