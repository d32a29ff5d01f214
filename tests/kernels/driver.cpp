// Checks every path of the kernels against sums in double precision, without PyTorch, so that it can run
// under sanitizers and emulators. Every array is its own allocation of exactly its size, at an odd address.
// Usage: driver [cases per width]
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <stdexcept>
#include <thread>

#include "attention.h"
#include "decoder.h"
#include "floats.h"
#include "kernels.h"
#include "rotation.h"

using namespace stow;

namespace {

std::mt19937 generator(0);

template <class T>
T draw(std::initializer_list<T> choices) {
  return choices.begin()[generator() % choices.size()];
}

struct Buffer {
  Type type;
  std::vector<int64_t> shape;
  int64_t count = 1;
  std::vector<uint8_t> bytes;

  Buffer(Type type, std::vector<int64_t> sizes) : type(type), shape(sizes) {
    for (int64_t size : shape) count *= size;
    const bool floating = type >= Type::kBfloat16;
    bytes = std::vector<uint8_t>(1 + count * (floating ? float_bytes(type) : type == Type::kInt64 ? 8 : 1));
    for (uint8_t& byte : bytes) byte = uint8_t(generator());  // padding too: nothing may depend on it
    for (int64_t i = 0; floating && i < count; ++i) set(i, float(generator() % 20001) / 1e5f - 0.07f);
  }
  uint8_t* data() { return bytes.data() + 1; }
  Array array() { return {data(), type, shape.data(), int64_t(shape.size())}; }
  void set(int64_t i, float value) { write_floats(data(), type, i, 1, &value); }
  float get(int64_t i) {
    float value;
    read_floats(data(), type, i, 1, &value);
    return value;
  }
};

struct Sample {
  int64_t bits, group_size, rows, columns, blocks, chunks, groups;
  bool has_zeros = generator() % 2;
  Buffer codes, scales, zeros;

  Sample(int64_t bits, int64_t group_size, int64_t rows, int64_t columns)
      : bits(bits),
        group_size(group_size),
        rows(rows),
        columns(columns),
        blocks((rows + 15) / 16),
        chunks((columns + 31) / 32),
        groups(group_size ? (columns + group_size - 1) / group_size : 1),
        codes(Type::kUint8, {blocks, chunks, bits * 64}),
        scales(draw({Type::kBfloat16, Type::kFloat32}), {blocks, groups, 16}),
        zeros(Type::kInt8, {blocks, groups, 16}) {}

  Packed packed() {
    return {codes.array(), scales.array(), has_zeros ? zeros.array() : Array{}, bits, group_size,
            rows,          columns};
  }
  int64_t group(int64_t n, int64_t k) {
    return (n / 16 * groups + (group_size ? k / group_size : 0)) * 16 + n % 16;
  }

  // Bit by bit, from the description of the layout.
  double weight(int64_t n, int64_t k) {
    int code = -(1 << (bits - 1));
    for (int bit = 0; bit < bits; ++bit) {
      const int64_t at = k % 32 / 4 * bits + bit, line = (n / 16 * chunks + k / 32) * bits + at / 8;
      code += (codes.data()[line * 64 + n % 16 * 4 + k % 4] >> at % 8 & 1) << bit;
    }
    const double zero = has_zeros ? int8_t(zeros.data()[group(n, k)]) : bits == 1 ? -0.5 : 0;
    return scales.get(group(n, k)) * (code - zero);
  }
};

const Pool kPool = {3, [](int64_t count, Pool::Body body, void* context) {
                      std::vector<std::thread> threads;
                      for (int64_t i = 0; i < count; ++i) threads.emplace_back(body, i, i + 1, context);
                      for (std::thread& thread : threads) thread.join();
                    }};

void require(bool holds, const char* what, const Sample& layer) {
  if (holds) return;
  std::printf("FAILED: %s on %s, %d bits, group %d, %d by %d\n", what, path_name(), int(layer.bits),
              int(layer.group_size), int(layer.rows), int(layer.columns));
  std::exit(1);
}

// Several terms leave a token as it was, to within the test's budget.
std::vector<double> rounded_token(Buffer& x, int64_t token, int64_t columns, int terms) {
  std::vector<double> values(columns);
  for (int64_t first = 0; first < columns; first += 32) {
    const int64_t end = std::min(first + 32, columns);
    float largest = 0;
    for (int64_t k = first; k < end; ++k) largest = std::max(largest, std::abs(x.get(token * columns + k)));
    const float scale = std::max(largest / 127, 0x1p-126f);
    for (int64_t k = first; k < end; ++k) {
      const float value = x.get(token * columns + k);
      values[k] = terms > 1 ? value : double(std::rint(value * (1 / scale))) * scale;
    }
  }
  return values;
}

void test_linear(Sample& layer, const std::vector<double>& weights, int64_t tokens) {
  const int64_t rows = layer.rows, columns = layer.columns;
  const bool is_wide = layer.bits > 8;  // then nothing is rounded, and the sums are too large for float16
  const Type half = is_wide ? Type::kBfloat16 : Type::kFloat16;
  const Type type = draw({Type::kFloat32, Type::kFloat32, Type::kBfloat16, half, Type::kFloat64});
  const double epsilon = type == Type::kBfloat16 ? 0x1p-8 : type == Type::kFloat16 ? 0x1p-11 : 0x1p-22;
  Buffer x(type, {tokens, columns}), bias(draw({Type::kFloat32, Type::kFloat16}), {rows});
  const int64_t nan_token = tokens && columns && !is_wide && generator() % 5 == 0 ? generator() % tokens : -1;
  if (nan_token >= 0) x.set(nan_token * columns + generator() % columns, draw({NAN, INFINITY, -INFINITY}));
  const bool has_bias = generator() % 2;
  Packed packed = layer.packed();
  packed.terms = is_wide ? 3 : draw({1, 1, 3});

  std::vector<double> expected, budget;
  for (int64_t t = 0; t < tokens; ++t) {
    const std::vector<double> a = rounded_token(x, t, columns, packed.terms);
    for (int64_t n = 0; n < rows; ++n) {
      double sum = has_bias ? bias.get(n) : 0, size = 0;
      for (int64_t k = 0; k < columns; ++k) {
        sum += a[k] * weights[n * columns + k];
        size += std::abs(weights[n * columns + k]);
      }
      expected.push_back(sum);
      budget.push_back(epsilon * std::abs(sum) + 2e-7 * size + 1e-6);
    }
  }
  for (const char* path : path_names()) {
    use_path(path);
    Buffer out(type, {tokens, rows});
    check_linear(x.array(), packed, has_bias ? bias.array() : Array{});
    linear(x.array(), packed, has_bias ? bias.array() : Array{}, out.data(), kPool);
    for (int64_t i = 0; i < out.count; ++i) {
      const float y = out.get(i);
      require(i / rows == nan_token ? std::isnan(y) : std::abs(y - expected[i]) <= budget[i], "linear",
              layer);
    }
  }
}

template <class Error, class F>
bool throws(F f) {
  try {
    f();
  } catch (const Error&) {
    return true;
  }
  return false;
}

void test_embedding(Sample& layer, const std::vector<double>& weights) {
  Buffer indices(Type::kInt64, {layer.rows});
  std::vector<float> out(layer.rows * layer.columns);
  for (const bool backwards : {false, true}) {  // rows in order are unpacked a block at a time
    const auto row = [&](int64_t i) { return backwards ? layer.rows - 1 - i : i; };
    for (int64_t i = 0; i < layer.rows; ++i) store(indices.data() + 8 * i, row(i));
    check_embedding(indices.array(), layer.packed());
    for (const char* path : path_names()) {
      use_path(path);
      std::fill(out.begin(), out.end(), NAN);
      embedding(indices.array(), layer.packed(), out.data(), kPool);
      for (int64_t i = 0; i < int64_t(out.size()); ++i) {
        const double expected = weights[row(i / layer.columns) * layer.columns + i % layer.columns];
        require(out[i] == float(expected), "embedding", layer);
      }
    }
  }
  if (layer.rows == 0) return;
  store(indices.data(), draw<int64_t>({-1, layer.rows, INT64_MIN}));
  const auto look_up = [&] { embedding(indices.array(), layer.packed(), out.data(), kPool); };
  require(throws<std::out_of_range>(look_up), "refusing an index", layer);
}

// A rotated weight gives what the same codes give for inputs that were scaled and rotated beforehand.
void test_rotation(Sample& layer, int64_t tokens) {
  const int64_t columns = layer.columns;
  Buffer scales(Type::kFloat32, {columns}), x(Type::kFloat32, {tokens, columns}), turned = x;
  for (int64_t t = 0; t < tokens; ++t) {
    std::vector<float> token(columns);
    for (int64_t k = 0; k < columns; ++k) token[k] = x.get(t * columns + k) * scales.get(k);
    hadamard(token.data(), columns);
    for (int64_t k = 0; k < columns; ++k) turned.set(t * columns + k, token[k]);
  }
  Packed rotated = layer.packed();
  rotated.input_scales = scales.array();
  for (const char* path : path_names()) {
    use_path(path);
    Buffer found(Type::kFloat32, {tokens, layer.rows}), expected = found;
    check_linear(x.array(), rotated, {});
    linear(x.array(), rotated, {}, found.data(), kPool);
    linear(turned.array(), layer.packed(), {}, expected.data(), kPool);
    require(found.bytes == expected.bytes, "rotation", layer);
  }
}

// Every path runs a whole transformer as the scalar one does, over more than one page of the cache.
void test_decoder(int64_t size) {
  const int64_t heads = 4, width = 48, inner = 80, vocabulary = 40, prompt = 131, capacity = 2 * kPage;
  std::vector<Sample> weights;
  weights.reserve(8);
  const auto matrix = [&](int64_t rows, int64_t columns) {
    Sample& w = weights.emplace_back(4, 32, rows, columns);
    // Large weights would magnify each rounding.
    for (int64_t i = 0; i < w.scales.count; ++i) w.scales.set(i, w.scales.get(i) / 4);
    const bool wide = w.scales.type == Type::kFloat32;
    return Matrix{w.codes.data(), w.scales.data(), nullptr, nullptr, nullptr, 4, 32, rows, columns, wide, 0};
  };
  const std::vector<float> ones(width, 1), angles(capacity * size, 0.7f);
  const Layer block = {matrix(heads * size, width), matrix(size, width), matrix(size, width),
                       matrix(width, heads * size), matrix(inner, width), matrix(inner, width),
                       matrix(width, inner), ones.data(), ones.data(), nullptr, nullptr, nullptr, nullptr,
                       capacity, 0};
  const Layer blocks[] = {block, block};
  const Matrix table = matrix(vocabulary, width);
  std::vector<int64_t> tokens(prompt + 3);
  for (int64_t& token : tokens) token = generator() % vocabulary;

  const Transformer model = {blocks, table, table, ones.data(), 2,     width, heads,
                             1,      size,  size,  0,           1e-5f, 0.1f};

  // The logits of the last four tokens, when the text is read in passes of these lengths.
  const auto logits = [&](const char* path, std::initializer_list<int64_t> counts) {
    use_path(path);
    std::vector<uint16_t> keys(2 * capacity * ((size + 15) / 16 * 16)), values = keys;
    std::vector<float> hidden(prompt * width), out(4 * vocabulary);
    int64_t position = 0, row = 0;
    for (const int64_t count : counts) {
      const int64_t outputs = position ? count : 1;
      const Text text = {keys.data(), values.data(), angles.data(), capacity, position, count, outputs};
      decode(model, {text}, &tokens[position], hidden.data(), &out[row * vocabulary], kPool);
      position += count;
      row += outputs;
    }
    return out;
  };
  const std::vector<float> expected = logits("scalar", {prompt, 3});
  for (const char* path : path_names()) {
    const std::vector<float> found = logits(path, {prompt, 3});
    require(found == logits(path, {prompt, 1, 1, 1}), "decoding in other passes", weights[0]);
    double error = 0, total = 0;
    for (size_t i = 0; i < found.size(); ++i) {
      error += std::pow(found[i] - expected[i], 2);
      total += std::pow(expected[i], 2);
    }
    require(error < 1e-3 * total, "decoding", weights[0]);  // one activation may round the other way
  }
}

// Values that lie on a grid, and reach its lowest code, must give that grid back.
void test_search(const Sample& layer, int64_t width) {
  const int64_t count = layer.rows, lowest = -(1 << (layer.bits - 1));
  const float zero = layer.bits == 1 ? -0.5f : 0;
  Buffer groups(Type::kFloat32, {1, count, width});
  for (int64_t i = 0; i < groups.count; ++i) {
    const int64_t code = lowest + (i % width ? generator() % (1 << layer.bits) : 0);
    groups.set(i, 0.25f * (float(code) - zero));
  }
  std::vector<float> found(2 * count);
  check_search(groups.array(), {layer.bits, false, false});
  search_grids(groups.array(), {layer.bits, false, false}, found.data(), kPool);
  for (int64_t i = 0; i < count; ++i) {
    require(std::abs(found[2 * i] - 0.25f) < 1e-5 && found[2 * i + 1] == zero, "the grid search", layer);
  }
}

// A damaged file can claim any sizes. Each claim is refused, or is one that the bytes really fit.
int test_wrong_sizes(Sample& layer) {
  int refused = 0;
  for (int64_t Packed::* size : {&Packed::bits, &Packed::group_size, &Packed::rows, &Packed::columns}) {
    Packed packed = layer.packed();
    const int64_t was = packed.*size;
    packed.*size =
        draw<int64_t>({was + 1, was - 1, was + 8, 2 * was, 0, -32, INT64_MAX, INT64_MAX - 7, INT64_MIN});
    const int64_t columns = std::clamp<int64_t>(packed.columns, 0, 1 << 13);
    Buffer x(Type::kFloat32, {draw({1, 2}), columns});
    if (throws<std::invalid_argument>([&] { check_linear(x.array(), packed, {}); })) {
      ++refused;
      continue;
    }
    for (const char* path : path_names()) {
      use_path(path);
      Buffer out(Type::kFloat32, {x.shape[0], packed.rows});
      linear(x.array(), packed, {}, out.data(), kPool);
    }
  }
  return refused;
}

}  // namespace

int main(int argc, char** argv) {
  const int cases = argc > 1 ? std::atoi(argv[1]) : 40;
  int refused = 0;
  for (int bits = 1; bits <= 16; ++bits) {
    for (int i = 0; i < (bits <= 8 ? cases : 8); ++i) {
      const int64_t group_sizes[] = {32, 0, 8, 16, 24, 96, 48, 4096};
      Sample layer(bits, group_sizes[i % 8], draw({0, 1, 16, 17, 33, 90}),
                  draw({0, 1, 8, 32, 45, 200, 200, 1100}));
      std::vector<double> weights;
      for (int64_t n = 0; n < layer.rows; ++n) {
        for (int64_t k = 0; k < layer.columns; ++k) weights.push_back(layer.weight(n, k));
      }
      test_linear(layer, weights, 1);
      test_linear(layer, weights, draw({0, 2, 3, 5, 8, 11, 17, 35, weights.size() < 4000 ? 259 : 5}));
      test_embedding(layer, weights);
      if (bits > 8) continue;
      test_rotation(layer, draw({1, 3}));
      test_search(layer, draw({1, 13, 32, 500}));
      refused += test_wrong_sizes(layer);
    }
  }
  for (int64_t size : {24, 32}) test_decoder(size);
  std::printf("refused %d wrong sizes\npassed:", refused);
  for (const char* path : path_names()) std::printf(" %s", path);
  std::printf("\n");
}
