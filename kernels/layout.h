// The packed layout, as every path reads it. It is drawn in lib/torchstow/quant/packing.py.
//
// Files built for different instruction sets include this header, so its functions are static:
// the linker must never hand one file's AVX2 copy to a CPU without AVX2.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "kernels.h"

#define STOW_INLINE inline __attribute__((always_inline))
#define STOW_LAMBDA __attribute__((always_inline))

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "packed files are little-endian");

namespace stow {

constexpr int kBlockRows = 16;
constexpr int kChunkColumns = 32;
constexpr int kChunkQuads = 8;  // a quad is four consecutive columns: one 32-bit lane of a row
constexpr int kLineBytes = 64;

// A weight whose sizes have been checked.
struct Weight {
  const uint8_t* codes;         // [blocks][chunks][bits][64]
  const uint8_t* scales;        // [blocks][groups][16], float32 if wide_scales, else bfloat16
  const int8_t* zeros;          // [blocks][groups][16], or null
  const uint8_t* input_scales;  // [columns] of float32 for a rotated weight, or null
  bool wide_scales;
  int bits;
  int terms;  // of each input: see Packed
  int span;   // 8, 16 or 32: the longest run of columns that never crosses a group or a chunk
  int64_t rows, columns, blocks, chunks, groups;
  int64_t group_size;  // a multiple of span; per channel, it covers the row
};

Weight describe(const Packed& packed);
int64_t count_elements(const Array& array, int64_t dims);  // the product of the first `dims` sizes

static STOW_INLINE int64_t ceil_div(int64_t a, int64_t b) { return a / b + (a % b != 0); }
static STOW_INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

// Mapped files may be unaligned, so all their reads go through memcpy.
template <class T>
static STOW_INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
static STOW_INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

template <int Value>
using Constant = std::integral_constant<int, Value>;

// Calls f(0) ... f(Count - 1), each with a compile-time constant.
template <int Count, class F>
static STOW_INLINE void unroll(F&& f) {
  if constexpr (Count > 0) {
    unroll<Count - 1>(f);
    f(Constant<Count - 1>{});
  }
}

// Calls f with `value`, which must be one of Choices, as a compile-time constant.
template <int... Choices, class F>
static STOW_INLINE void choose(int value, F&& f) {
  ((value == Choices ? f(Constant<Choices>{}) : void()), ...);
}

template <class F>
static STOW_INLINE void choose_bits(int bits, F&& f) {
  choose<1, 2, 3, 4, 5, 6, 7, 8>(bits, f);
}

static constexpr uint32_t each_byte(uint32_t byte) { return byte * 0x01010101u; }

// A line of bytes with the low n bits set, for each n. The table is defined out of the compiler's sight,
// which would otherwise rebuild each mask from a scalar whenever it runs out of registers.
struct alignas(kLineBytes) LowBits {
  uint8_t mask[9][kLineBytes];
};
#if defined(_WIN32)
extern const LowBits kLowBits;
#else
extern __attribute__((visibility("hidden"))) const LowBits kLowBits;
#endif

// Bits [First, First + Count) of every byte position's bit string, as one unsigned byte each.
// `Lanes` is uint32_t for one row, or a vector of it for several; `chunk` points at the first of them.
template <int First, int Count, class Lanes>
static STOW_INLINE Lanes extract(const uint8_t* chunk) {
  constexpr int line = First / 8, shift = First % 8;
  constexpr int low = Count < 8 - shift ? Count : 8 - shift;  // bits in the first line
  const auto mask = [](int count) STOW_LAMBDA {
    if constexpr (std::is_scalar_v<Lanes>) {
      return each_byte((1 << count) - 1);
    } else {
      return load<Lanes>(&kLowBits.mask[count]);
    }
  };
  Lanes field = (load<Lanes>(chunk + line * kLineBytes) >> shift) & mask(low);
  if constexpr (low < Count) {
    field |= (load<Lanes>(chunk + (line + 1) * kLineBytes) & mask(Count - low)) << low;
  }
  return field;
}

// Codes of more than a byte have no integer product.
static STOW_INLINE bool is_wide(const Weight& w) { return w.bits > 8; }

// Where a row's bytes begin in its first chunk.
static STOW_INLINE const uint8_t* codes_of_row(const Weight& w, int64_t row) {
  return w.codes + row / kBlockRows * w.chunks * w.bits * kLineBytes + row % kBlockRows * 4;
}

// A chunk's unsigned codes, for Rows rows from where `chunk` points: [Rows][32] bytes. Wide codes give their
// low bytes, and then their high ones.
template <int Bits, int Rows>
static void unpack_chunk(const uint8_t* __restrict chunk, uint8_t* __restrict out) {
  unroll<(Bits + 7) / 8>([&](auto byte) STOW_LAMBDA {
    constexpr int kFirst = 8 * byte, kCount = Bits - kFirst < 8 ? Bits - kFirst : 8;
#pragma GCC unroll 1  // or it is unrolled before it can be vectorized
    for (int r = 0; r < Rows; ++r, out += kChunkColumns) {
      unroll<kChunkQuads>([&](auto j) STOW_LAMBDA {
        store(out + 4 * j, extract<j * Bits + kFirst, kCount, uint32_t>(chunk + 4 * r));
      });
    }
  });
}

// The unsigned code that stands for a weight of 0, when the weight has no zeros.
static constexpr float default_origin(int bits) { return bits == 1 ? 0.5f : float(1 << (bits - 1)); }

// weight = scale * (unsigned code - origin)
struct Group {
  float scale, origin;
};

// That of a row, or of one that lies `below` it in the same block.
static STOW_INLINE Group group_at(const Weight& w, int64_t row, int64_t group, int below = 0) {
  const int64_t i = (row / kBlockRows * w.groups + group) * kBlockRows + row % kBlockRows + below;
  const uint32_t scale =
      w.wide_scales ? load<uint32_t>(w.scales + 4 * i) : uint32_t{load<uint16_t>(w.scales + 2 * i)} << 16;
  return {load<float>(&scale), w.zeros ? float((1 << (w.bits - 1)) + w.zeros[i]) : default_origin(w.bits)};
}

}  // namespace stow
