// Embedding: unpack and scale the rows that are asked for.
#include <stdexcept>

#include "rotation.h"
#include "tasks.h"

namespace stow {
namespace {

std::vector<int64_t> checked_rows(const Array& indices, int64_t rows) {
  const uint8_t* data = static_cast<const uint8_t*>(indices.data);
  std::vector<int64_t> wanted(count_elements(indices, indices.dims));
  for (size_t i = 0; i < wanted.size(); ++i) {
    wanted[i] = indices.type == Type::kInt32 ? load<int32_t>(data + 4 * i) : load<int64_t>(data + 8 * i);
    if (wanted[i] < 0 || wanted[i] >= rows) {
      throw std::out_of_range("index " + std::to_string(wanted[i]) + " is out of range for an embedding of " +
                              std::to_string(rows) + " rows");
    }
  }
  return wanted;
}

void dequantize_row(const Weight& w, int64_t row, uint8_t* __restrict codes, float* __restrict out) {
  unpack_row(w, row, codes);
  for (int64_t g = 0; g < w.groups; ++g) {
    const Group group = group_at(w, row, g);
    const int64_t first = g * w.group_size, end = first + std::min(w.group_size, w.columns - first);
    for (int64_t k = first; k < end; ++k) out[k] = group.scale * (float(codes[k]) - group.origin);
  }
  if (w.input_scales) {
    asm("" ::: "memory");  // the products above are rounded before they are added
    hadamard(out, w.columns);
    scale_inputs(w, out);
  }
}

}  // namespace

void embedding(const Array& indices, const Packed& weight, float* out, const Pool& pool) {
  const Weight w = describe(weight);
  const std::vector<int64_t> wanted = checked_rows(indices, w.rows);
  const int64_t count = int64_t(wanted.size()), padded = w.chunks * kChunkColumns;
  if (count == 0 || padded == 0) return;

  const int64_t workers = workers_for(pool, double(count) * double(padded), 1 << 13);
  const int64_t stride = padded + kLineBytes;  // threads must not share a cache line
  std::vector<uint8_t> scratch(workers * stride);
  run_tasks(pool, workers, workers, [&](int64_t task, int64_t worker) {
    for (int64_t i = count * task / workers; i < count * (task + 1) / workers; ++i) {
      dequantize_row(w, wanted[i], scratch.data() + worker * stride, out + i * w.columns);
    }
  });
}

}  // namespace stow
