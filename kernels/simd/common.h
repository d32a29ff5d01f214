// The vector kernels are written once, against a struct `Isa` that each instruction set defines in its
// own file before including simd/definitions.h. A lane is one row of the weight, so no sum crosses lanes.
//
//   kLanes             rows in a vector: 4, 8 or 16
//   kTileTokens        tokens that the blocked kernel keeps in registers
//   kNarrow            whether dot products are summed in 16 bits, and so must be widened often
//   kMixedSigns        whether a dot product takes one signed and one unsigned operand
//   Words, Ints, Floats, Bytes, Sum    vectors of uint32, int32, float, uint8, and of partial sums
//   dot_unsigned(sum, weights, codes)  adds four products to each lane; the weights are unsigned bytes
//   dot_signed(sum, weights, codes)    the same for signed weights
//   widen(sum, factor) the partial sums as Ints, optionally times a factor
//   look_up(table, nibbles)            a byte of a 16-byte table for each byte
//   round(floats)      to the nearest integer, ties to even
//   low_bytes(ints)    the low byte of each lane, for storing
//   load_bfloat16(p), load_float16(p), load_int8(p)    kLanes values, as Floats
//   pin(vector)        keeps the compiler from reordering a sum into more registers than there are
#pragma once

#include "../floats.h"
#include "../path.h"

namespace stow {
namespace {

using Words = Isa::Words;
using Ints = Isa::Ints;
using Floats = Isa::Floats;
using Bytes = Isa::Bytes;
using Sum = Isa::Sum;

constexpr int kLanes = Isa::kLanes;
constexpr int kParts = kBlockRows / kLanes;  // vectors in a block of rows

// One token is multiplied straight from the packed bytes, which are unsigned. More share unpacked
// panels, which are signed. The dot product then dictates whether activations are stored plus 128.
STOW_INLINE bool streams(const Job& job) { return job.tokens == 1; }
STOW_INLINE int32_t code_offset(const Job& job) { return streams(job) == Isa::kMixedSigns ? 0 : 128; }

STOW_INLINE Floats to_floats(Ints ints) { return __builtin_convertvector(ints, Floats); }
STOW_INLINE Words broadcast_quad(const uint8_t* codes) { return Words{} + load<uint32_t>(codes); }

// One float for each row of a block.
struct Block {
  Floats part[kParts];
};

// `at` counts values from the start of the scales or zeros.
STOW_INLINE Block load_scales(const Weight& w, int64_t at) {
  Block scales;
  if (__builtin_expect(w.wide_scales, false)) {
    for (int p = 0; p < kParts; ++p) scales.part[p] = load<Floats>(w.scales + 4 * (at + p * kLanes));
  } else {
    for (int p = 0; p < kParts; ++p) scales.part[p] = Isa::load_bfloat16(w.scales + 2 * (at + p * kLanes));
  }
  return scales;
}

// The zeros plus `offset`, or `otherwise` if the weight has none.
STOW_INLINE Block load_origins(const Weight& w, int64_t at, float offset, float otherwise) {
  Block origins;
  if (__builtin_expect(w.zeros != nullptr, false)) {
    for (int p = 0; p < kParts; ++p) origins.part[p] = Isa::load_int8(w.zeros + at + p * kLanes) + offset;
  } else {
    for (int p = 0; p < kParts; ++p) origins.part[p] = Floats{} + otherwise;
  }
  return origins;
}

// Follows a block's groups along its columns, without dividing.
struct GroupCursor {
  int64_t at, columns_left;

  STOW_INLINE GroupCursor(const Weight& w, int64_t block, int64_t column)
      : at((block * w.groups + (column ? column / w.group_size : 0)) * kBlockRows),
        columns_left(w.group_size - (column ? column % w.group_size : 0)) {}

  STOW_INLINE void advance(const Weight& w, int columns) {
    columns_left -= columns;
    if (columns_left == 0) {
      at += kBlockRows;
      columns_left = w.group_size;
    }
  }
};

// Prefetching never faults, so the address may lie past the end of the weight.
STOW_INLINE void prefetch(const void* from, int64_t ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(from) + ahead));
}

STOW_INLINE Block load_bias(const Job& job, int64_t block) {
  const int64_t row = block * kBlockRows, count = job.weight.rows - row;
  if (!job.bias) return {};
  float bias[kBlockRows] = {};
  if (count >= kBlockRows) {
    read_floats(job.bias, job.bias_type, row, kBlockRows, bias);
  } else {
    read_floats(job.bias, job.bias_type, row, count, bias);
  }
  return load<Block>(bias);
}

// Scales a block's totals for a run of tokens, adds the bias, and writes them out. `total(t, p)` is part p
// of the t-th token's. A whole block has a constant size, and so is vectorized.
template <class Total>
STOW_INLINE void store_outputs(const Job& job, int64_t block, int64_t first_token, int64_t tokens,
                               Total total) {
  const Block bias = load_bias(job, block);
  const Grid* grids = job.grids + first_token;
  const int64_t rows = job.weight.rows, count = rows - block * kBlockRows;
  const int64_t first = first_token * rows + block * kBlockRows;
  const auto finish = [&](int64_t t, void* to) STOW_LAMBDA {
    const float scale = grids[t].scale;
    unroll<kParts>([&](auto p) STOW_LAMBDA {
      store(static_cast<uint8_t*>(to) + p * sizeof(Floats), total(t, p) * scale + bias.part[p]);
    });
  };
  if (count >= kBlockRows && job.type == Type::kFloat32) {
    uint8_t* out = static_cast<uint8_t*>(job.out);
    for (int64_t t = 0; t < tokens; ++t) finish(t, out + (first + t * rows) * sizeof(float));
    return;
  }
  for (int64_t t = 0; t < tokens; ++t) {
    float y[kBlockRows];
    finish(t, y);
    if (count >= kBlockRows) {
      write_floats(job.out, job.type, first + t * rows, kBlockRows, y);
    } else {
      write_floats(job.out, job.type, first + t * rows, count, y);
    }
  }
}

}  // namespace
}  // namespace stow
