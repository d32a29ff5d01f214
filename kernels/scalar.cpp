// The path for any CPU, written to be read: every other path computes the same sums.
#include <algorithm>
#include <cmath>
#include <vector>

#include "floats.h"
#include "path.h"
#include "rotation.h"

namespace stow {
namespace {

void quantize(const Job& job, int64_t token, float* x) {
  const int64_t columns = job.weight.columns;
  read_floats(job.x, job.type, token * columns, columns, x);
  if (job.weight.input_scales) {
    scale_inputs(job.weight, x);
    hadamard(x, columns);
  }
  std::fill(x + columns, x + job.weight.chunks * kChunkColumns, 0.0f);

  const int span = job.weight.span;
  uint8_t* out = job.codes + token * job.stride;
  for (const float* chunk = x; chunk < x + columns; chunk += kChunkColumns) {
    float largest = 0;
    for (int k = 0; k < kChunkColumns; ++k) {
      largest = std::isnan(chunk[k]) ? INFINITY : std::max(largest, std::abs(chunk[k]));
    }
    const float scale = activation_scale(largest), inverse = 1.0f / scale;
    for (int first = 0; first < kChunkColumns; first += span, out += span_bytes(span)) {
      for (int k = 0; k < span; ++k) {
        store(out + k, int8_t(std::isnan(scale) ? 0 : std::rint(chunk[first + k] * inverse)));
      }
      store(out + span, SpanFactors{scale, 0});  // this path has no use for the offset
    }
  }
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
    unpack_row(w, row, u.data());
    float bias = 0;
    if (job.bias) read_floats(job.bias, job.bias_type, row, 1, &bias);
    for (int64_t token = first_token; token < end_token; ++token) {
      const float y = dot(w, row, u.data(), job.codes + token * job.stride) + bias;
      write_floats(job.out, job.type, token * w.rows + row, 1, &y);
    }
  }
}

// What simd/transformer.h needs. The compiler builds these vectors from whatever the CPU has.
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

#include "simd/transformer.h"

const stow::Path stow::kScalar = {"scalar", quantize, multiply, kSteps};
