// The path for any CPU, written to be read: every other path computes the same sums.
#include <algorithm>
#include <cmath>
#include <vector>

#include "floats.h"
#include "path.h"
#include "rotation.h"

namespace stow {
namespace {

// Writes the codes of a token's chunks, and leaves in x what they don't hold.
void round_chunks(const Weight& w, float* x, uint8_t* out) {
  for (float* chunk = x; chunk < x + w.columns; chunk += kChunkColumns) {
    float largest = 0;
    for (int k = 0; k < kChunkColumns; ++k) {
      largest = std::isnan(chunk[k]) ? INFINITY : std::max(largest, std::abs(chunk[k]));
    }
    const float scale = activation_scale(largest), inverse = 1.0f / scale;
    for (int first = 0; first < kChunkColumns; first += w.span, out += span_bytes(w.span)) {
      for (int k = 0; k < w.span; ++k) {
        const int8_t code = int8_t(std::isnan(scale) ? 0 : std::rint(chunk[first + k] * inverse));
        store(out + k, code);
        chunk[first + k] -= scale * code;
      }
      store(out + w.span, SpanFactors{scale, 0});  // this path has no use for the offset
    }
  }
}

void quantize(const Job& job, int64_t token, float* x) {
  const Weight& w = job.weight;
  read_floats(job.x, job.type, token * w.columns, w.columns, x);
  if (w.input_scales) {
    scale_inputs(w, x);
    hadamard(x, w.columns);
  }
  std::fill(x + w.columns, x + w.chunks * kChunkColumns, 0.0f);
  for (int term = 0; term < w.terms; ++term) round_chunks(w, x, codes_of(job, token, term));
}

// sum over k of  weight's scale * (u[k] - origin) * token's scale * a[k],  in integers within a span.
float dot(const Weight& w, int64_t row, const uint8_t* u, const uint8_t* token) {
  float total = 0;
  for (int64_t first = 0; first < w.columns; first += w.span, token += span_bytes(w.span)) {
    int32_t products = 0, sum = 0;
    for (int k = 0; k < w.span; ++k) {
      const int8_t a = load<int8_t>(token + k);
      products += u[first + k] * a;
      sum += a;
    }
    const Group group = group_at(w, row, first / w.group_size);
    const float scale = load<SpanFactors>(token + w.span).scale;
    total += group.scale * (scale * (float(products) - group.origin * float(sum)));
  }
  return total;
}

void multiply(const Job& job, int64_t first_block, int64_t end_block, int64_t first_token,
              int64_t end_token) {
  const Weight& w = job.weight;
  std::vector<uint8_t> u(w.chunks * kChunkColumns);
  for (int64_t row = first_block * kBlockRows; row < std::min(end_block * kBlockRows, w.rows); ++row) {
    choose_bits(w.bits, [&](auto bits) {
      for (int64_t c = 0; c < w.chunks; ++c) {
        unpack_chunk<bits, 1>(codes_of_row(w, row) + c * bits * kLineBytes, u.data() + c * kChunkColumns);
      }
    });
    float bias = 0;
    if (job.bias) read_floats(job.bias, job.bias_type, row, 1, &bias);
    for (int64_t token = first_token; token < end_token; ++token) {
      float y = bias;
      for (int term = 0; term < w.terms; ++term) y += dot(w, row, u.data(), codes_of(job, token, term));
      write_floats(job.out, job.type, token * w.rows + row, 1, &y);
    }
  }
}

// What the two headers below need. The compiler builds these vectors from whatever the CPU has.
struct Isa {
  static constexpr int kLanes = 4;
  typedef int32_t Ints __attribute__((vector_size(16)));
  typedef float Floats __attribute__((vector_size(16)));

  static Floats load_float16(const uint16_t* from) {
    return Floats{from_float16(from[0]), from_float16(from[1]), from_float16(from[2]), from_float16(from[3])};
  }
};

}  // namespace
}  // namespace stow

#include "simd/dequantize.h"
#include "simd/transformer.h"

const stow::Path stow::kScalar = {"scalar", quantize, multiply, kFloatRows, kSteps};
