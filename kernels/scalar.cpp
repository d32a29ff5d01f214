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

  float low = 0, high = 0;
  bool has_nan = false;
  for (int64_t k = 0; k < columns; ++k) {
    low = std::min(low, x[k]);
    high = std::max(high, x[k]);
    has_nan |= std::isnan(x[k]);
  }
  const Grid grid = job.grids[token] = choose_grid(low, high, has_nan);

  int8_t* codes = reinterpret_cast<int8_t*>(job.codes + token * job.code_stride);
  const float inverse = 1.0f / grid.scale;
  for (int64_t k = 0; k < columns; ++k) {
    const int steps = std::isnan(inverse) ? 0 : int(std::rint(x[k] * inverse));
    codes[k] = int8_t(std::clamp(steps + grid.zero, -128, 127));
  }
}

// sum over k of  scale[g] * (u[k] - origin[g]) * (a[k] - zero),  in integers as far as that is exact.
float dot(const Weight& w, int64_t row, const uint8_t* u, const int8_t* a, int32_t zero) {
  float total = 0;
  for (int64_t first = 0; first < w.columns; first += w.span) {
    int32_t products = 0, sum = 0;
    for (int64_t k = first; k < std::min(first + w.span, w.columns); ++k) {
      const int16_t steps = int16_t(a[k] - zero);
      products += u[k] * steps;
      sum += steps;
    }
    const Group group = group_at(w, row, first / w.group_size);
    total += group.scale * (float(products) - group.origin * float(sum));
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
      const int8_t* a = reinterpret_cast<const int8_t*>(job.codes + token * job.code_stride);
      const Grid grid = job.grids[token];
      const float y = grid.scale * dot(w, row, u.data(), a, grid.zero) + bias;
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
