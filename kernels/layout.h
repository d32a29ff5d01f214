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
  Lanes field = (load<Lanes>(chunk + line * kLineBytes) >> shift) & load<Lanes>(&kLowBits.mask[low]);
  if constexpr (low < Count) {
    field |= (load<Lanes>(chunk + (line + 1) * kLineBytes) & load<Lanes>(&kLowBits.mask[Count - low])) << low;
  }
  return field;
}

// The unsigned codes of one row: chunks * 32 bytes.
static inline void unpack_row(const Weight& w, int64_t row, uint8_t* out) {
  choose_bits(w.bits, [&](auto bits) {
    constexpr int kBits = bits;
    const uint8_t* chunk = w.codes + row / kBlockRows * w.chunks * kBits * kLineBytes + row % kBlockRows * 4;
    for (int64_t c = 0; c < w.chunks; ++c, chunk += kBits * kLineBytes, out += kChunkColumns) {
      unroll<kChunkQuads>([&](auto j) { store(out + 4 * j, extract<j * kBits, kBits, uint32_t>(chunk)); });
    }
  });
}

// The unsigned code that stands for a weight of 0, when the weight has no zeros.
static constexpr float default_origin(int bits) { return bits == 1 ? 0.5f : float(1 << (bits - 1)); }

// weight = scale * (unsigned code - origin)
struct Group {
  float scale, origin;
};

static inline Group group_at(const Weight& w, int64_t row, int64_t group) {
  const int64_t i = (row / kBlockRows * w.groups + group) * kBlockRows + row % kBlockRows;
  const uint32_t scale =
      w.wide_scales ? load<uint32_t>(w.scales + 4 * i) : uint32_t{load<uint16_t>(w.scales + 2 * i)} << 16;
  return {load<float>(&scale), w.zeros ? float((1 << (w.bits - 1)) + w.zeros[i]) : default_origin(w.bits)};
}

}  // namespace stow
