// One pass of a few tokens through a transformer, with no Python and no dispatcher between its steps.
#include "decoder.h"

#include <functional>
#include <memory>

#include "product.h"
#include "team.h"

namespace stow {
namespace {

Packed packed(const Matrix& m) {
  const Type scale_type = m.wide_scales ? Type::kFloat32 : Type::kBfloat16;
  const int terms = m.weight_only ? 2 : 1;  // which is more exact than the float16 of the cache
  return {{m.codes}, {m.scales, scale_type}, {m.zeros}, m.bits, m.group_size, m.rows,
          m.columns, {m.input_scales},       terms};
}

struct Token {
  const Text* text;
  int64_t position;
};

// Up to kMostQueries queries of one text that share a key head, and the pages that they see.
struct Tile {
  HeadCache cache;
  Query queries[kMostQueries];
  int count;
  int64_t first_page, pages;
};

class Pass {
 public:
  Pass(const Transformer& model, const std::vector<Text>& texts, float* hidden, const Pool& pool)
      : model_(model),
        path_(current_path()),
        steps_(path_.steps),
        pool_(pool),
        texts_(texts),
        hidden_(hidden) {
    for (const Text& text : texts) {
      for (int64_t t = 0; t < text.count; ++t) tokens_.push_back({&text, text.position + t});
    }
    int64_t inner = 0;
    for (int64_t i = 0; i < model.depth; ++i) inner = std::max(inner, model.layers[i].gate.rows);
    const int64_t all_heads = model.heads * model.head_size, key_heads = model.key_heads * model.head_size;
    const std::pair<float**, int64_t> buffers[] = {
        {&normed_, model.width}, {&change_, model.width}, {&queries_, all_heads}, {&mixed_, all_heads},
        {&keys_, key_heads},     {&values_, key_heads},   {&gates_, inner},       {&ups_, inner}};
    int64_t total = kCacheLanes;
    for (const auto& buffer : buffers) total += ceil_div(count() * buffer.second, kCacheLanes) * kCacheLanes;
    memory_.reset(new float[total]);
    // Threads write neighbouring blocks of 16 outputs, which must not share a cache line.
    float* free = memory_.get() + -reinterpret_cast<uintptr_t>(memory_.get()) % kLineBytes / sizeof(float);
    for (const auto& [pointer, width] : buffers) {
      *pointer = free;
      free += ceil_div(count() * width, kCacheLanes) * kCacheLanes;
    }
  }

  void run(const int64_t* ids, float* out) {
    if (const int64_t size = count(); model_.embedding.codes) {
      embedding({ids, Type::kInt64, &size, 1}, packed(model_.embedding), hidden_, pool_);
    }
    each_token([&](int64_t t) { normalize(t, model_.layers[0].attention_norm); });
    for (int64_t i = 0; i < model_.depth; ++i) {
      const Layer& layer = model_.layers[i];
      const bool is_last = i + 1 == model_.depth;
      fetch_small_things(i);
      project(normed_, {into(queries_, layer.query), into(keys_, layer.key), into(values_, layer.value)});
      remember(i);
      if (is_last) keep_outputs();  // no later layer reads what the others would become
      if (tokens_.empty()) return;
      attend(i);
      project(mixed_, {into(change_, layer.output)});
      add_and_normalize(layer.after_attention_norm, layer.mlp_norm);
      project(normed_, {into(gates_, layer.gate), into(ups_, layer.up)});
      each_token([&, inner = layer.gate.rows](int64_t t) {
        steps_.gate(gates_ + t * inner, ups_ + t * inner, inner, model_.gelu);
      });
      const float* next_norm = is_last ? model_.norm : model_.layers[i + 1].attention_norm;
      prefetch_bytes(next_norm, 4 * model_.width);
      project(gates_, {into(change_, layer.down)});
      add_and_normalize(layer.after_mlp_norm, next_norm);
    }
    if (model_.head.codes) {
      project(normed_, {into(out, model_.head)});
    } else {
      std::copy_n(normed_, count() * model_.width, out);
    }
  }

 private:
  int64_t count() const { return int64_t(tokens_.size()); }

  static Product into(float* out, const Matrix& matrix) {
    return {describe(packed(matrix)), matrix.bias, out};
  }

  void project(const float* x, std::initializer_list<Product> products) const {
    multiply_all(x, count(), products, path_, pool_);
  }

  // The short steps between products would each wait for memory, with every other thread waiting for them.
  void fetch_small_things(int64_t index) const {
    const Layer& layer = model_.layers[index];
    prefetch_bytes(layer.mlp_norm, 4 * model_.width);
    if (index + 1 < model_.depth) {
      prefetch_bytes(&layer + 1, sizeof layer);
    }
    for (int64_t h = 0; h < model_.key_heads; ++h) {
      const HeadCache head = cache(texts_[0], index, h);
      prefetch_bytes(head.keys + texts_[0].position / kCacheLanes * kCacheLanes * head.padded,
                     2 * kCacheLanes * head.padded);
    }
  }

  template <class F>
  void each_token(F f) const {
    run_each(pool_, pool_.threads, count(), [&](int64_t t, int64_t) { f(t); });
  }

  void normalize(int64_t t, const float* weight) const {
    const int64_t width = model_.width;
    steps_.normalize(hidden_ + t * width, weight, model_.epsilon, width, normed_ + t * width);
  }

  // Adds the change to the hidden state, after its own norm if it has one, and applies the next norm.
  void add_and_normalize(const float* own_norm, const float* next_norm) const {
    each_token([&, width = model_.width](int64_t t) {
      float *x = hidden_ + t * width, *change = change_ + t * width;
      if (own_norm) steps_.normalize(change, own_norm, model_.epsilon, width, change);
      std::transform(x, x + width, change, x, std::plus<>());
      normalize(t, next_norm);
    });
  }

  HeadCache cache(const Text& text, int64_t layer, int64_t head) const {
    const int64_t padded = ceil_div(model_.head_size, kCacheLanes) * kCacheLanes;
    const int64_t start = (layer * model_.key_heads + head) * text.capacity * padded;
    return {text.keys + start, text.values + start, model_.head_size, padded, model_.scaling};
  }

  // Gives queries and keys their positions, and puts keys and values in the cache.
  void remember(int64_t index) const {
    const Layer& layer = model_.layers[index];
    each_token([&, size = model_.head_size, turned = model_.rotary_size](int64_t t) {
      const Text& text = *tokens_[t].text;
      const int64_t position = tokens_[t].position;
      const auto place = [&](float* head, const float* norm) {
        if (norm) steps_.normalize(head, norm, model_.epsilon, size, head);
        if (layer.rotation < 0) return;
        const float* angles = text.angles + (layer.rotation * text.capacity + position) * turned;
        steps_.turn(head, angles, angles + turned / 2, turned);
      };
      for (int64_t h = 0; h < model_.heads; ++h)
        place(queries_ + (t * model_.heads + h) * size, layer.query_norm);
      for (int64_t h = 0; h < model_.key_heads; ++h) {
        const int64_t at = (t * model_.key_heads + h) * size;
        place(keys_ + at, layer.key_norm);
        steps_.remember(cache(text, index, h), position, keys_ + at, values_ + at);
      }
    });
  }

  void keep_outputs() {
    const int64_t width = model_.width, all_heads = model_.heads * model_.head_size;
    int64_t kept = 0;
    for (int64_t t = 0; t < count(); ++t) {
      const auto [text, position] = tokens_[t];
      if (position < text->position + text->count - text->outputs) continue;
      std::memmove(hidden_ + kept * width, hidden_ + t * width, width * sizeof(float));
      std::memmove(queries_ + kept * all_heads, queries_ + t * all_heads, all_heads * sizeof(float));
      tokens_[kept++] = tokens_[t];
    }
    tokens_.resize(kept);
  }

  void find_tiles(int64_t index) {
    const int64_t sharing = model_.heads / model_.key_heads, window = model_.layers[index].window;
    tiles_.clear();
    for (int64_t key_head = 0; key_head < model_.key_heads; ++key_head) {
      for (int64_t t = 0; t < count(); ++t) {
        const auto [text, position] = tokens_[t];
        const int64_t first = std::max<int64_t>(0, position + 1 - window);
        for (int64_t h = 0; h < sharing; ++h) {
          const bool is_new_text = h == 0 && (t == 0 || tokens_[t - 1].text != text);
          if (is_new_text || tiles_.back().count == kMostQueries) {
            tiles_.push_back({cache(*text, index, key_head), {}, 0, first / kPage, 0});
          }
          Tile& tile = tiles_.back();
          const int64_t head = t * model_.heads + key_head * sharing + h;
          tile.queries[tile.count++] = {queries_ + head * model_.head_size, first, position};
          tile.pages = position / kPage + 1 - tile.first_page;
        }
      }
    }
  }

  // Threads take whole tiles. A single token may have too few to share evenly, and then they take pages.
  void attend(int64_t index) {
    find_tiles(index);
    const int64_t tiles = int64_t(tiles_.size()), pages = tiles_[0].pages;
    const int64_t seen = std::min(model_.layers[index].window, tokens_.back().position + 1);
    const int64_t workers =
        workers_for(pool_, double(seen * count() * model_.heads * model_.head_size), 1 << 14);
    const auto attend_page = [&](const Tile& tile, int64_t page, Softmax* out) {
      steps_.attend(tile.cache, tile.queries, tile.count, tile.first_page + page, out);
    };
    if (count() > 1 || tiles % workers == 0) {
      return run_tasks(pool_, workers, tiles, [&](int64_t task, int64_t) {
        const Tile& tile = tiles_[tiles - 1 - task];  // the longest first
        Softmax found[kMostQueries];
        join_pages(tile, [&](int64_t page) { return attend_page(tile, page, found), found; });
      });
    }
    const int64_t units = tiles * pages, rows = tiles_[0].count;
    pages_.resize(units * rows);
    run_tasks(pool_, workers, workers, [&](int64_t task, int64_t) {
      for (int64_t unit = units * task / workers; unit < units * (task + 1) / workers; ++unit) {
        attend_page(tiles_[unit / pages], unit % pages, &pages_[unit * rows]);
      }
    });
    run_tasks(pool_, pages > 4 ? workers : 1, tiles, [&](int64_t task, int64_t) {
      join_pages(tiles_[task], [&](int64_t page) { return &pages_[(task * pages + page) * rows]; });
    });
  }

  // Finishes a tile's queries. `softmaxes(page)` gives each one's softmax over that page.
  template <class F>
  void join_pages(const Tile& tile, F softmaxes) const {
    const int64_t size = model_.head_size;
    Softmax all[kMostQueries];
    for (int r = 0; r < tile.count; ++r) {
      std::fill_n(all[r].mixed, tile.cache.padded, 0.0f);
      all[r].peak = -FLT_MAX;
      all[r].total = 0;
    }
    for (int64_t page = 0; page < tile.pages; ++page) {
      const Softmax* found = softmaxes(page);
      for (int r = 0; r < tile.count; ++r) steps_.join(all[r], found[r], size);
    }
    for (int r = 0; r < tile.count; ++r) {
      float* __restrict out = mixed_ + (tile.queries[r].features - queries_);
      const float factor = 1 / all[r].total;
      for (int64_t i = 0; i < size; ++i) out[i] = all[r].mixed[i] * factor;
    }
  }

  const Transformer& model_;
  const Path& path_;
  const Steps& steps_;
  const Pool& pool_;
  const std::vector<Text>& texts_;
  std::vector<Token> tokens_;
  float* hidden_;
  std::unique_ptr<float[]> memory_;
  float *normed_, *change_, *queries_, *mixed_, *keys_, *values_, *gates_, *ups_;  // each [tokens][its width]
  std::vector<Tile> tiles_;
  std::vector<Softmax> pages_;  // [tiles][pages][queries]
};

}  // namespace

void decode(const Transformer& model, const std::vector<Text>& texts, const int64_t* tokens, float* hidden,
            float* out, const Pool& pool) {
  Team::run(pool, [&](const Pool& team) { Pass(model, texts, hidden, team).run(tokens, out); });
}

}  // namespace stow
