// Linear: quantize every token, then share blocks of rows among the threads.
#include "path.h"
#include "scratch.h"
#include "tasks.h"

namespace stow {
namespace {

void quantize_tokens(const Path& path, const Job& job, const Pool& pool) {
  constexpr int64_t kTokensPerTask = 8;
  const int64_t padded = job.weight.chunks * kChunkColumns;
  const int64_t workers = workers_for(pool, double(job.tokens) * double(padded), 1 << 14);
  Scratch<float, 2048> scratch(workers * padded);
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

}  // namespace

void linear(const Array& x, const Packed& weight, const Array& bias, void* out, const Pool& pool) {
  Job job;
  job.weight = describe(weight);
  job.tokens = count_elements(x, x.dims - 1);
  if (job.tokens == 0 || weight.rows == 0) return;
  job.x = x.data;
  job.out = out;
  job.type = x.type;
  job.bias = bias.data;
  job.bias_type = bias.type;
  // An odd number of cache lines keeps the tokens of a tile from competing for one cache set.
  job.code_stride = (ceil_div(weight.columns, 64) | 1) * 64;
  job.sum_stride = job.weight.chunks * kChunkColumns / job.weight.span;

  Scratch<Grid, 8> grids(job.tokens);
  Scratch<uint8_t, 4608> codes((job.tokens + 1) * job.code_stride);
  Scratch<float, 256> sums(job.tokens * job.sum_stride);
  job.grids = grids.get();
  job.codes = codes.get();
  job.sums = sums.get();

  const Path& path = current_path();
  quantize_tokens(path, job, pool);
  multiply_blocks(path, job, pool);
}

}  // namespace stow
