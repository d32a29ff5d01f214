// One pass of a few tokens through a transformer, with no Python and no dispatcher between its steps.
#include "decoder.h"

#include <cmath>
#include <functional>
#include <numeric>

#include "product.h"
#include "team.h"

namespace stow {
namespace {

Packed packed(const Matrix& m) {
  const Type scale_type = m.wide_scales ? Type::kFloat32 : Type::kBfloat16;
  return {{m.codes}, {m.scales, scale_type}, {m.zeros}, m.bits, m.group_size, m.rows,
          m.columns, {m.input_scales}};
}

class Pass {
 public:
  Pass(const Transformer& model, float* hidden, int64_t count, int64_t position, const Pool& pool)
      : model_(model),
        path_(current_path()),
        steps_(path_.steps),
        pool_(pool),
        hidden_(hidden),
        count_(count),
        position_(position) {
    int64_t inner = 0;
    for (int64_t i = 0; i < model.depth; ++i) inner = std::max(inner, model.layers[i].gate.rows);
    const int64_t all_heads = model.heads * model.head_size, key_heads = model.key_heads * model.head_size;
    const std::pair<float**, int64_t> buffers[] = {
        {&normed_, model.width}, {&change_, model.width}, {&queries_, all_heads}, {&mixed_, all_heads},
        {&keys_, key_heads},     {&values_, key_heads},   {&gates_, inner},       {&ups_, inner}};
    int64_t total = kCacheLanes;
    for (const auto& buffer : buffers) total += ceil_div(count * buffer.second, kCacheLanes) * kCacheLanes;
    memory_.reset(new float[total]);
    // Threads write neighbouring blocks of 16 outputs, which must not share a cache line.
    float* free = memory_.get() + -reinterpret_cast<uintptr_t>(memory_.get()) % kLineBytes / sizeof(float);
    for (const auto& [pointer, width] : buffers) {
      *pointer = free;
      free += ceil_div(count * width, kCacheLanes) * kCacheLanes;
    }
  }

  void run(float* out) {
    for (int64_t i = 0; i < model_.depth; ++i) {
      const Layer& layer = model_.layers[i];
      add_and_normalize(i > 0, layer.attention_norm);
      fetch_small_things(i);
      project(normed_, {into(queries_, layer.query), into(keys_, layer.key), into(values_, layer.value)});
      remember(i);
      if (i + 1 == model_.depth) {
        if (!out) return;
        keep_last_token();  // no later layer reads what the others would become
      }
      attend(i);
      project(mixed_, {into(change_, layer.output)});
      add_and_normalize(true, layer.mlp_norm);
      project(normed_, {into(gates_, layer.gate), into(ups_, layer.up)});
      each_token([&, inner = layer.gate.rows](int64_t t) {
        steps_.gate(gates_ + t * inner, ups_ + t * inner, inner);
      });
      if (i + 1 < model_.depth) prefetch_bytes(model_.layers[i + 1].attention_norm, 4 * model_.width);
      project(gates_, {into(change_, layer.down)});
    }
    add_and_normalize(true, model_.norm);
    if (model_.head.codes) {
      project(normed_, {into(out, model_.head)});
    } else {
      std::copy_n(normed_, model_.width, out);
    }
  }

 private:
  static Product into(float* out, const Matrix& matrix) {
    return {describe(packed(matrix)), matrix.bias, out};
  }

  void project(const float* x, std::initializer_list<Product> products) const {
    multiply_all(x, count_, products, path_, pool_);
  }

  // The short steps between products would each wait for memory, with every other thread waiting for them.
  void fetch_small_things(int64_t index) const {
    const Layer& layer = model_.layers[index];
    prefetch_bytes(layer.mlp_norm, 4 * model_.width);
    if (index + 1 < model_.depth) {
      prefetch_bytes(&layer + 1, sizeof layer);
    }
    for (int64_t h = 0; h < model_.key_heads; ++h) {
      const HeadCache head = cache(index, h);
      prefetch_bytes(head.keys + position_ / kCacheLanes * kCacheLanes * head.padded,
                     2 * kCacheLanes * head.padded);
    }
  }

  template <class F>
  void each_token(F f) const {
    constexpr int64_t kRun = 8;
    run_tasks(pool_, pool_.threads, ceil_div(count_, kRun), [&](int64_t task, int64_t) {
      for (int64_t t = task * kRun; t < smaller(count_, (task + 1) * kRun); ++t) f(t);
    });
  }

  void add_and_normalize(bool add, const float* weight) const {
    each_token([&, width = model_.width](int64_t t) {
      float* x = hidden_ + t * width;
      if (add) std::transform(x, x + width, change_ + t * width, x, std::plus<>());
      steps_.normalize(x, weight, model_.epsilon, width, normed_ + t * width);
    });
  }

  HeadCache cache(int64_t layer, int64_t head) const {
    const int64_t padded = ceil_div(model_.head_size, kCacheLanes) * kCacheLanes;
    const int64_t start = (layer * model_.key_heads + head) * model_.capacity * padded;
    return {model_.keys + start, model_.values + start, model_.head_size, padded, model_.scaling};
  }

  // Gives queries and keys their positions, and puts keys and values in the cache.
  void remember(int64_t index) const {
    const Layer& layer = model_.layers[index];
    each_token([&, size = model_.head_size](int64_t t) {
      const auto place = [&](float* head, const float* norm) {
        const int64_t angles = (position_ + t) * size / 2;
        if (norm) steps_.normalize(head, norm, model_.epsilon, size, head);
        if (layer.rotary) steps_.turn(head, model_.cos + angles, model_.sin + angles, size);
      };
      for (int64_t h = 0; h < model_.heads; ++h)
        place(queries_ + (t * model_.heads + h) * size, layer.query_norm);
      for (int64_t h = 0; h < model_.key_heads; ++h) {
        const int64_t at = (t * model_.key_heads + h) * size;
        place(keys_ + at, layer.key_norm);
        steps_.remember(cache(index, h), position_ + t, keys_ + at, values_ + at);
      }
    });
  }

  void keep_last_token() {
    hidden_ += (count_ - 1) * model_.width;
    queries_ += (count_ - 1) * model_.heads * model_.head_size;
    position_ += count_ - 1;
    count_ = 1;
  }

  // The queries that share a key head are taken in tiles. A single token has too few tiles to share evenly
  // among the threads, so its positions are cut into runs too.
  void attend(int64_t index) {
    const int64_t size = model_.head_size, sharing = model_.heads / model_.key_heads, rows = count_ * sharing;
    const int64_t tiles = ceil_div(rows, kMostQueries), pieces = tiles * model_.key_heads;
    const int64_t window = model_.layers[index].window, seen = smaller(window, position_ + count_);
    const int64_t workers = workers_for(pool_, double(seen * count_ * model_.heads * size), 1 << 14);
    const int64_t runs = count_ == 1 ? workers / std::gcd(workers, pieces) : 1;
    if (runs > 1) partial_.resize(model_.heads * runs);

    run_tasks(pool_, workers, pieces * runs, [&](int64_t task, int64_t) {
      const int64_t run = task % runs, tile = tiles - 1 - task / runs % tiles, key_head = task / runs / tiles;
      const int64_t first_row = tile * kMostQueries, count = smaller(kMostQueries, rows - first_row);
      Query own[kMostQueries];
      Query* queries = runs > 1 ? &partial_[run * model_.heads + key_head * sharing + first_row] : own;
      for (int64_t r = 0; r < count; ++r) {
        const int64_t token = (first_row + r) / sharing,
                      head = key_head * sharing + (first_row + r) % sharing;
        queries[r].features = queries_ + (token * model_.heads + head) * size;
        queries[r].last = position_ + token;
        queries[r].first = std::max<int64_t>(0, queries[r].last + 1 - window);
      }
      const int64_t first = queries[0].first / kCacheLanes * kCacheLanes, end = queries[count - 1].last + 1;
      const int64_t length = ceil_div(end - first, runs * kCacheLanes) * kCacheLanes;
      steps_.attend(cache(index, key_head), queries, int(count), first + run * length,
                    smaller(end, first + (run + 1) * length));
      for (int64_t r = 0; runs == 1 && r < count; ++r) join(own + r, 1);
    });
    for (int64_t head = 0; runs > 1 && head < model_.heads; ++head) join(&partial_[head], runs);
  }

  // Finishes the softmax of one query, whose runs lie `heads` apart.
  void join(const Query* query, int64_t runs) const {
    float peak = query->peak, total = 0;
    float* __restrict out = mixed_ + (query->features - queries_);
    const auto each_run = [&](auto f) {
      for (int64_t run = 0; run < runs; ++run) f(query[run * model_.heads]);
    };
    const auto share = [&](const Query& run) { return run.peak == peak ? 1.0f : std::exp(run.peak - peak); };
    each_run([&](const Query& run) { peak = std::max(peak, run.peak); });
    each_run([&](const Query& run) { total += run.total * share(run); });
    std::fill_n(out, model_.head_size, 0.0f);
    each_run([&, size = model_.head_size](const Query& run) {
      const float factor = share(run) / total;
      for (int64_t i = 0; i < size; ++i) out[i] += run.mixed[i] * factor;
    });
  }

  const Transformer& model_;
  const Path& path_;
  const Steps& steps_;
  const Pool& pool_;
  float* hidden_;
  int64_t count_, position_;
  std::unique_ptr<float[]> memory_;
  float *normed_, *change_, *queries_, *mixed_, *keys_, *values_, *gates_, *ups_;  // each [count][its width]
  std::vector<Query> partial_;                                                     // [runs][heads]
};

}  // namespace

void decode(const Transformer& model, const int64_t* tokens, float* hidden, int64_t count, int64_t position,
            float* out, const Pool& pool) {
  Team::run(pool, [&](const Pool& team) {
    if (model.embedding.codes)
      embedding({tokens, Type::kInt64, &count, 1}, packed(model.embedding), hidden, team);
    Pass(model, hidden, count, position, team).run(out);
  });
}

}  // namespace stow
