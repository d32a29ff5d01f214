// The vector kernels are written once, against a struct `Isa` that each instruction set defines in its
// own file before including simd/definitions.h. A lane is one row of the weight, so no sum crosses lanes.
//
//   kLanes             rows in a vector: 4, 8 or 16
//   kTileTokens        tokens that the blocked kernel keeps in registers
//   kNarrow            whether dot products are summed in 16 bits, and so must be widened often
//   kMixedSigns        whether a dot product takes the weights as unsigned; otherwise both are signed
//   Words, Ints, Floats, Sum           vectors of uint32, int32, float, and of partial sums
//   dot(sum, weights, codes)           adds four products of bytes to each lane
//   widen(sum, factor)                 the partial sums times a factor, as Ints
//   multiply_add(a, b, c)              a * b + c, rounded once
//   round(floats)      to the nearest integer, ties to even
//   low_bytes(ints)    the low byte of each lane, for storing
//   load_bfloat16(p), load_float16(p), load_int8(p)    kLanes values, as Floats
//   pin(vector)        keeps the compiler from reordering a sum into more registers than there are
#pragma once

#include <cstddef>

#include "../floats.h"
#include "../path.h"

namespace stow {
namespace {

using Words = Isa::Words;
using Ints = Isa::Ints;
using Floats = Isa::Floats;
using Sum = Isa::Sum;

constexpr int kLanes = Isa::kLanes;
constexpr int kParts = kBlockRows / kLanes;  // vectors in a block of rows

STOW_INLINE Floats to_floats(Ints ints) { return __builtin_convertvector(ints, Floats); }
STOW_INLINE Floats splat(float value) { return value - Floats{}; }

// One float for each row of a block.
struct Block {
  Floats part[kParts];
};

STOW_INLINE void clear(Block* blocks, int64_t count) {
  Floats zero = {};
  Isa::pin(zero);  // or GCC uses a string instruction, which measured 5% of a whole model
  for (int64_t i = 0; i < count; ++i) unroll<kParts>([&](auto p) STOW_LAMBDA { blocks[i].part[p] = zero; });
}

// `at` counts values from the start of the scales.
STOW_INLINE Block load_scales(const Weight& w, int64_t at) {
  Block scales;
  if (__builtin_expect(w.wide_scales, false)) {
    for (int p = 0; p < kParts; ++p) scales.part[p] = load<Floats>(w.scales + 4 * (at + p * kLanes));
  } else {
    for (int p = 0; p < kParts; ++p) scales.part[p] = Isa::load_bfloat16(w.scales + 2 * (at + p * kLanes));
  }
  return scales;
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

// Adds up the totals of each token's terms and the block's bias, and writes them out. A whole block has a
// constant size, and so is vectorized.
inline void store_outputs(const Job& job, int64_t block, int64_t first_token, int64_t tokens,
                          const Block* totals) {
  const Block bias = load_bias(job, block);
  const int terms = job.weight.terms;
  const int64_t rows = job.weight.rows, count = rows - block * kBlockRows;
  const int64_t first = first_token * rows + block * kBlockRows;
  const auto finish = [&](int64_t t, void* to) STOW_LAMBDA {
    unroll<kParts>([&](auto p) STOW_LAMBDA {
      Floats sum = totals[t * terms].part[p];
      for (int term = 1; term < terms; ++term) sum += totals[t * terms + term].part[p];
      store(static_cast<uint8_t*>(to) + p * sizeof(Floats), sum + bias.part[p]);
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
