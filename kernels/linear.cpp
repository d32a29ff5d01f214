// Linear: quantize every token, then share blocks of rows among the threads.
#include <array>
#include <optional>

#include "floats.h"
#include "product.h"
#include "scratch.h"
#include "tasks.h"

namespace stow {
namespace {

void quantize_tokens(const Path& path, const Job& job, const Pool& pool) {
  const int64_t padded = job.weight.chunks * kChunkColumns;
  const int64_t workers = workers_for(pool, double(job.tokens) * double(padded), 1 << 12);
  Scratch<float, 8192> scratch(workers * padded);
  run_each(pool, workers, job.tokens, [&](int64_t token, int64_t worker) {
    path.quantize(job, token, scratch.get() + worker * padded);
  });
}

void multiply_blocks(const Path& path, const Job& job, const Pool& pool) {
  const Weight& w = job.weight;
  // Work is counted in multiplications. Fetching and unpacking a weight costs about as much as three.
  const double work = double(w.rows) * double(w.columns) * double(job.tokens * w.terms + 3);
  const int64_t workers = workers_for(pool, work, 1 << 18);

  // Tasks are long enough to stream memory at full speed, and each worker gets as many.
  const int64_t shares = workers == 1 ? 1 : int64_t(std::clamp(work / double(workers << 23), 1.0, 64.0));
  const int64_t batches =
      std::max(ceil_div(job.tokens, kMostTokens / w.terms), std::min(job.tokens, workers / w.blocks));
  const int64_t batch_tokens = ceil_div(job.tokens, batches);
  const int64_t bands = std::min(w.blocks, workers * ceil_div(shares, batches));
  const bool is_matrix =
      path.multiply_many && batch_tokens * w.terms >= kMatrixTokens && w.span == kChunkColumns;
  Multiply* multiply = is_matrix ? path.multiply_many : path.multiply;
  // Where workers take several bands each, the bands shrink, so that nobody waits long for the last.
  const auto edge = [&](int64_t band) {
    const int64_t left = bands - band;
    return w.blocks - (bands >= 2 * workers ? w.blocks * left * left / bands : w.blocks * left) / bands;
  };
  run_tasks(pool, workers, ceil_div(job.tokens, batch_tokens) * bands, [&](int64_t task, int64_t) {
    const int64_t band = task % bands, first_token = task / bands * batch_tokens;
    multiply(job, edge(band), edge(band + 1), first_token, std::min(job.tokens, first_token + batch_tokens));
  });
}

// Rounds one set of tokens for each job that it is given, unless the last job's weight asked for the same.
class RoundedTokens {
 public:
  // `job` has its first seven fields, and is returned with the others.
  Job fill(Job job, const Path& path, const Pool& pool) {
    const Weight& w = job.weight;
    // An odd number of cache lines keeps the tokens of a tile from competing for one cache set.
    const int64_t spans = w.chunks * kChunkColumns / w.span;
    job.stride = (ceil_div(spans * span_bytes(w.span), kLineBytes) | 1) * kLineBytes;
    const bool is_ready = codes_ && w.span == last_.span && w.bits == last_.bits && w.terms == last_.terms &&
                          !w.zeros == !last_.zeros && w.input_scales == last_.input_scales;
    if (!is_ready) codes_.emplace(job.tokens * w.terms * job.stride);
    job.codes = codes_->get();
    if (!is_ready) quantize_tokens(path, job, pool);
    last_ = w;
    // Short spans are rare, so they are streamed for one token only.
    const int64_t count = job.tokens * w.terms;
    if (count == 1) job.side_by_side = job.codes;
    if (count == 1 || count > kFewTokens || w.span != kChunkColumns) return job;
    if (!is_ready) interleave(job, count);
    job.side_by_side = side_by_side_.data();
    return job;
  }

 private:
  void interleave(const Job& job, int64_t count) {
    using Span = std::array<uint8_t, span_bytes(kChunkColumns)>;
    side_by_side_.resize(job.weight.chunks * count * sizeof(Span));
    uint8_t* to = side_by_side_.data();
    for (int64_t c = 0; c < job.weight.chunks; ++c) {
      for (int64_t t = 0; t < count; ++t, to += sizeof(Span)) {
        store(to, load<Span>(job.codes + t * job.stride + c * sizeof(Span)));
      }
    }
  }

  std::optional<Scratch<uint8_t, 12288>> codes_;
  std::vector<uint8_t> side_by_side_;
  Weight last_;
};

// Unpacks each block, and multiplies the tokens by it as they are.
void multiply_wide(const Path& path, const Job& job, const Pool& pool) {
  const Weight& w = job.weight;
  std::vector<float> x(job.tokens * w.columns);
  read_floats(job.x, job.type, 0, int64_t(x.size()), x.data());
  const int64_t workers = workers_for(pool, double(w.rows) * double(x.size()), 1 << 14);
  Scratch<float, 16> scratch(workers * kBlockRows * w.columns);
  run_each(pool, workers, w.blocks, [&](int64_t block, int64_t worker) {
    float* values = scratch.get() + worker * kBlockRows * w.columns;
    const int64_t first = block * kBlockRows;
    path.rows.block(w, first, values);
    for (int64_t row = first; row < smaller(first + kBlockRows, w.rows); ++row, values += w.columns) {
      float bias = 0;
      if (job.bias) read_floats(job.bias, job.bias_type, row, 1, &bias);
      for (int64_t t = 0; t < job.tokens; ++t) {
        const float y = path.rows.dot(values, x.data() + t * w.columns, w.columns) + bias;
        write_floats(job.out, job.type, t * w.rows + row, 1, &y);
      }
    }
  });
}

void multiply(const Path& path, const Job& job, RoundedTokens& rounded, const Pool& pool) {
  if (is_wide(job.weight)) return multiply_wide(path, job, pool);
  multiply_blocks(path, rounded.fill(job, path, pool), pool);
}

Job job_for(const float* x, int64_t tokens, const Product& product) {
  return {product.weight, x, product.out, Type::kFloat32, product.bias, Type::kFloat32, tokens};
}

int64_t block_bytes(const Weight& w) { return w.chunks * w.bits * kLineBytes; }

// Asks memory for what a run of blocks reads first, so that it arrives while the token is being rounded.
void warm_up(const Weight& w, int64_t first, int64_t end) {
  if (w.input_scales) prefetch_bytes(w.input_scales, 4 * w.columns);
  for (int64_t block = first; block < end; block += ceil_div(end - first, kStreams)) {
    prefetch_bytes(w.codes + block * block_bytes(w), 512);
    prefetch_bytes(w.scales + (block * w.groups * kBlockRows << (1 + w.wide_scales)), 512 / 8);
  }
}

// The threads share the bytes of all the weights evenly. Each rounds the token for itself, which is quicker
// than waiting for one that does.
void multiply_token(const float* x, std::initializer_list<Product> products, const Path& path,
                    const Pool& pool) {
  int64_t bytes = 0;
  for (const Product& product : products) bytes += product.weight.blocks * block_bytes(product.weight);
  const int64_t workers = workers_for(pool, double(bytes), 1 << 14);
  run_tasks(pool, workers, workers, [&](int64_t task, int64_t) {
    int64_t before = 0;
    RoundedTokens rounded;
    for (const Product& product : products) {
      const Weight& w = product.weight;
      const auto edge = [&](int64_t share) {
        return std::clamp<int64_t>((bytes * share / workers - before) / block_bytes(w), 0, w.blocks);
      };
      const int64_t first = edge(task), end = edge(task + 1);
      before += w.blocks * block_bytes(w);
      if (first == end) continue;
      warm_up(w, first, end);
      path.multiply(rounded.fill(job_for(x, 1, product), path, Pool{1, nullptr}), first, end, 0, 1);
    }
  });
}

}  // namespace

void multiply_all(const float* x, int64_t tokens, std::initializer_list<Product> products, const Path& path,
                  const Pool& pool) {
  const auto has_wide_codes = [](const Product& product) { return is_wide(product.weight); };
  if (tokens == 1 && std::none_of(products.begin(), products.end(), has_wide_codes)) {
    return multiply_token(x, products, path, pool);
  }
  RoundedTokens rounded;
  for (const Product& product : products) multiply(path, job_for(x, tokens, product), rounded, pool);
}

void linear(const Array& x, const Packed& weight, const Array& bias, void* out, const Pool& pool) {
  linear(x, weight, bias, out, current_path(), pool);
}

void linear(const Array& x, const Packed& weight, const Array& bias, void* out, const Path& path,
            const Pool& pool) {
  const int64_t tokens = count_elements(x, x.dims - 1);
  if (tokens == 0 || weight.rows == 0) return;
  RoundedTokens rounded;
  const Job job = {describe(weight), x.data, out, x.type, bias.data, bias.type, tokens};
  multiply(path, job, rounded, pool);
}

}  // namespace stow
