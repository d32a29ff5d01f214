// Linear: quantize every token, then share blocks of rows among the threads.
#include "product.h"
#include "tasks.h"

namespace stow {
namespace {

void quantize_tokens(const Path& path, const Job& job, const Pool& pool) {
  constexpr int64_t kTokensPerTask = 8;
  const int64_t padded = job.weight.chunks * kChunkColumns;
  const int64_t workers = workers_for(pool, double(job.tokens) * double(padded), 1 << 14);
  Scratch<float, 4096> scratch(workers * padded);
  run_tasks(pool, workers, ceil_div(job.tokens, kTokensPerTask), [&](int64_t task, int64_t worker) {
    const int64_t end = std::min(job.tokens, (task + 1) * kTokensPerTask);
    for (int64_t token = task * kTokensPerTask; token < end; ++token) {
      path.quantize(job, token, scratch.get() + worker * padded);
    }
  });
  uint8_t* ones = job.codes + job.tokens * job.code_stride;
  std::memset(ones, 1, job.weight.columns);
  std::memset(ones + job.weight.columns, 0, padded - job.weight.columns);
}

void multiply_blocks(const Path& path, const Job& job, const Pool& pool) {
  const Weight& w = job.weight;
  // Work is counted in multiplications. Fetching and unpacking a weight costs about as much as three.
  const double work = double(w.rows) * double(w.columns) * double(job.tokens + 3);
  const int64_t workers = workers_for(pool, work, 1 << 18);

  // Tasks are long enough to stream memory at full speed, and each worker gets as many.
  const int64_t shares = workers == 1 ? 1 : int64_t(std::clamp(work / double(workers << 23), 1.0, 64.0));
  const int64_t batches =
      std::max(ceil_div(job.tokens, kMostTokens), std::min(job.tokens, workers / w.blocks));
  const int64_t batch_tokens = ceil_div(job.tokens, batches);
  const int64_t bands = std::min(w.blocks, workers * ceil_div(shares, batches));
  // Where workers take several bands each, the bands shrink, so that nobody waits long for the last.
  const auto edge = [&](int64_t band) {
    const int64_t left = bands - band;
    return w.blocks - (bands >= 2 * workers ? w.blocks * left * left / bands : w.blocks * left) / bands;
  };
  run_tasks(pool, workers, ceil_div(job.tokens, batch_tokens) * bands, [&](int64_t task, int64_t) {
    const int64_t band = task % bands, first_token = task / bands * batch_tokens;
    path.multiply(job, edge(band), edge(band + 1), first_token,
                  std::min(job.tokens, first_token + batch_tokens));
  });
}

// An odd number of cache lines keeps the tokens of a tile from competing for one cache set.
int64_t code_stride(const Weight& w) { return (ceil_div(w.columns, 64) | 1) * 64; }
int64_t sum_stride(const Weight& w) { return w.chunks * kChunkColumns / w.span; }

}  // namespace

Product::Product(const Weight& w, const void* x, Type type, int64_t tokens, const void* bias, Type bias_type,
                 void* out, const Path& path, const Pool& pool)
    : path_(path), grids_(tokens), codes_((tokens + 1) * code_stride(w)), sums_(tokens * sum_stride(w)) {
  job_ = {w,
          x,
          out,
          type,
          bias,
          bias_type,
          tokens,
          grids_.get(),
          codes_.get(),
          sums_.get(),
          code_stride(w),
          sum_stride(w)};
  quantize_tokens(path, job_, pool);
}

void Product::multiply(const Pool& pool) const { multiply_blocks(path_, job_, pool); }

void Product::multiply_together(const Product* products, int count, const Pool& pool) {
  const auto block_bytes = [](const Weight& w) { return w.chunks * w.bits * kLineBytes; };
  int64_t bytes = 0;
  for (int i = 0; i < count; ++i)
    bytes += products[i].job_.weight.blocks * block_bytes(products[i].job_.weight);
  const int64_t workers = workers_for(pool, double(bytes), 1 << 14);
  run_tasks(pool, workers, workers, [&](int64_t task, int64_t) {
    int64_t begin = bytes * task / workers, end = bytes * (task + 1) / workers;
    for (const Product* product = products; product < products + count; ++product) {
      const Weight& w = product->job_.weight;
      const auto block_at = [&](int64_t byte) {
        return std::clamp<int64_t>(byte / block_bytes(w), 0, w.blocks);
      };
      if (block_at(begin) < block_at(end))
        product->path_.multiply(product->job_, block_at(begin), block_at(end), 0, 1);
      begin -= w.blocks * block_bytes(w);
      end -= w.blocks * block_bytes(w);
    }
  });
}

void linear(const Array& x, const Packed& weight, const Array& bias, void* out, const Pool& pool) {
  const int64_t tokens = count_elements(x, x.dims - 1);
  if (tokens == 0 || weight.rows == 0) return;
  Product(describe(weight), x.data, x.type, tokens, bias.data, bias.type, out, current_path(), pool)
      .multiply(pool);
}

}  // namespace stow
