// Int8 activations times packed 1- to 8-bit weights, and floats times wider ones.
// Nothing here knows about PyTorch. The layout is drawn in lib/torchstow/quant/packing.py.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace stow {

enum class Type { kOther, kUint8, kInt8, kInt32, kInt64, kBfloat16, kFloat16, kFloat32, kFloat64 };

// A contiguous array, of any alignment, that the caller owns. Nothing about it is trusted.
struct Array {
  const void* data = nullptr;
  Type type = Type::kOther;
  const int64_t* shape = nullptr;
  int64_t dims = -1;  // -1 for an optional argument that was left out

  bool given() const { return dims >= 0; }
};

struct Packed {
  Array codes, scales, zeros;
  int64_t bits, group_size, rows, columns;
  Array input_scales = {};  // given for a rotated weight
  // Each input is the sum of this many int8 terms: itself rounded, then what that left rounded, and so on.
  // Two hold 16 bits of the largest input in each 32, and three are as exact as float32.
  int terms = 1;
};

// The part of a config that decides which grids a group may have.
struct Rounding {
  int64_t bits;
  bool zero_point, positive_scales;
};

// The caller's thread pool: `run` calls `body` on ranges that together cover [0, count), and waits.
struct Pool {
  using Body = void (*)(int64_t begin, int64_t end, void* context);
  int64_t threads;
  void (*run)(int64_t count, Body body, void* context);
};

// These throw std::invalid_argument unless every array has the type and shape that the sizes imply.
// Call them before allocating a result.
void check_linear(const Array& x, const Packed& weight, const Array& bias);
void check_embedding(const Array& indices, const Packed& weight);
void check_search(const Array& groups, const Rounding& how);

// `out` has x's type and leading shape, and `rows` values a token. The arguments must have been checked.
void linear(const Array& x, const Packed& weight, const Array& bias, void* out, const Pool& pool);

// `out` has `columns` values an index. Throws std::out_of_range for an index that is not a row.
void embedding(const Array& indices, const Packed& weight, float* out, const Pool& pool);

// `groups` is [rows, groups, width]. `out` gets each group's scale, and then its zero point.
void search_grids(const Array& groups, const Rounding& how, float* out, const Pool& pool);

// The paths that this CPU can run, fastest first. The first is used until another is chosen.
std::vector<const char*> path_names();
const char* path_name();
bool use_path(const std::string& name);

}  // namespace stow
