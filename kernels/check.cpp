// Every size that the kernels rely on is checked here, so no file can make them read out of bounds.
#include <algorithm>
#include <initializer_list>
#include <stdexcept>

#include "layout.h"

namespace stow {
namespace {

using Shape = std::initializer_list<int64_t>;
using std::to_string;

[[noreturn]] void refuse(const std::string& message) { throw std::invalid_argument(message); }

std::string show(const int64_t* shape, int64_t dims) {
  std::string text = "(";
  for (int64_t i = 0; i < dims; ++i) text += (i ? ", " : "") + to_string(shape[i]);
  return text + (dims == 1 ? ",)" : ")");
}

std::string show(Type type) {
  constexpr const char* names[] = {"another dtype", "uint8",   "int8",    "int32",  "int64",
                                   "bfloat16",      "float16", "float32", "float64"};
  return names[int(type)];
}

bool is_float(Type type) { return type >= Type::kBfloat16; }

// A tensor whose storage has been released keeps its shape, and has no data.
void expect_data(const char* name, const Array& array) {
  if (!array.data && count_elements(array, array.dims)) refuse(std::string(name) + " must have storage");
}

void expect(const char* name, const Array& array, bool type_fits, const char* types, Shape shape) {
  const bool shape_fits =
      array.dims == int64_t(shape.size()) && std::equal(shape.begin(), shape.end(), array.shape);
  if (!type_fits || !shape_fits) {
    refuse(std::string(name) + " must be " + types + " of shape " + show(shape.begin(), shape.size()) +
           ", not " + show(array.type) + " of shape " + show(array.shape, array.dims));
  }
  expect_data(name, array);
}

void check_weight(const Packed& p) {
  if (p.bits < 1 || p.bits > 16) refuse("bits must be from 1 to 16, not " + to_string(p.bits));
  if (p.group_size < 0 || p.group_size % 8) {
    refuse("group_size must be a multiple of 8, or 0 for per channel, not " + to_string(p.group_size));
  }
  if (p.rows < 0 || p.columns < 0) {
    refuse("rows and columns must not be negative, but are " + to_string(p.rows) + " and " +
           to_string(p.columns));
  }
  const Weight w = describe(p);
  const Shape per_group = {w.blocks, w.groups, kBlockRows};
  expect("codes", p.codes, p.codes.type == Type::kUint8, "uint8", {w.blocks, w.chunks, w.bits * kLineBytes});
  expect("scales", p.scales, w.wide_scales || p.scales.type == Type::kBfloat16, "bfloat16 or float32",
         per_group);
  if (p.zeros.given()) expect("zeros", p.zeros, p.zeros.type == Type::kInt8, "int8", per_group);
  if (p.input_scales.given()) {
    expect("input_scales", p.input_scales, p.input_scales.type == Type::kFloat32, "float32", {p.columns});
  }
}

}  // namespace

int64_t count_elements(const Array& array, int64_t dims) {
  uint64_t count = 1;  // unsigned, since the other sizes of an empty array may overflow before the 0
  for (int64_t i = 0; i < dims; ++i) count *= uint64_t(array.shape[i]);
  return int64_t(count);
}

Weight describe(const Packed& p) {
  Weight w;
  w.codes = static_cast<const uint8_t*>(p.codes.data);
  w.scales = static_cast<const uint8_t*>(p.scales.data);
  w.zeros = static_cast<const int8_t*>(p.zeros.data);
  w.input_scales = static_cast<const uint8_t*>(p.input_scales.data);
  w.wide_scales = p.scales.type == Type::kFloat32;
  w.bits = int(p.bits);
  w.terms = p.terms;
  w.rows = p.rows;
  w.columns = p.columns;
  w.blocks = ceil_div(p.rows, kBlockRows);
  w.chunks = ceil_div(p.columns, kChunkColumns);
  w.groups = p.group_size ? ceil_div(p.columns, p.group_size) : 1;
  w.group_size = w.groups > 1 ? p.group_size : int64_t{1} << 62;
  w.span = w.group_size % 32 == 0 ? 32 : w.group_size % 16 == 0 ? 16 : 8;
  return w;
}

void check_linear(const Array& x, const Packed& weight, const Array& bias) {
  check_weight(weight);
  if (!is_float(x.type)) {
    refuse("the input must be float32, bfloat16, float16 or float64, not " + show(x.type));
  }
  if (x.dims < 1 || x.shape[x.dims - 1] != weight.columns) {
    refuse("the input's last dimension must be " + to_string(weight.columns) + ", but its shape is " +
           show(x.shape, x.dims));
  }
  expect_data("the input", x);
  if (bias.given()) expect("bias", bias, is_float(bias.type), "floating point", {weight.rows});
}

void check_embedding(const Array& indices, const Packed& weight) {
  check_weight(weight);
  if (indices.type != Type::kInt32 && indices.type != Type::kInt64) {
    refuse("indices must be int32 or int64, not " + show(indices.type));
  }
  expect_data("indices", indices);
}

void check_search(const Array& groups, const Rounding& how) {
  if (how.bits < 1 || how.bits > 8) refuse("bits must be from 1 to 8, not " + to_string(how.bits));
  if (groups.type != Type::kFloat32 || groups.dims != 3 || groups.shape[2] < 1) {
    refuse("groups must be float32 of shape (rows, groups, width), not " + show(groups.type) + " of shape " +
           show(groups.shape, groups.dims));
  }
  expect_data("groups", groups);
}

}  // namespace stow
