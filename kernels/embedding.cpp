// Embedding: unpack and scale the rows that are asked for.
#include <stdexcept>

#include "path.h"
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

}  // namespace

void embedding(const Array& indices, const Packed& weight, float* out, const Pool& pool) {
  const Weight w = describe(weight);
  const std::vector<int64_t> wanted = checked_rows(indices, w.rows);
  const int64_t count = int64_t(wanted.size()), padded = w.chunks * kChunkColumns;
  if (count == 0 || padded == 0) return;

  const int64_t workers = workers_for(pool, double(count) * double(padded), 1 << 13);
  const FloatRows& rows = current_path().rows;
  run_each(pool, workers, ceil_div(count, kBlockRows), [&](int64_t run, int64_t) {
    const int64_t first = run * kBlockRows, end = smaller(first + kBlockRows, count);
    bool is_a_block = end - first == kBlockRows && wanted[first] % kBlockRows == 0;
    for (int64_t i = first + 1; i < end; ++i) is_a_block &= wanted[i] == wanted[i - 1] + 1;
    if (is_a_block) return rows.block(w, wanted[first], out + first * w.columns);
    for (int64_t i = first; i < end; ++i) rows.one(w, wanted[i], out + i * w.columns);
  });
}

}  // namespace stow
