// The Hadamard transform of rotated weights. lib/torchstow/quant/rotation.py explains it.
// Every path does the same sums in the same order, so all agree to the last bit.
#pragma once

#include "layout.h"

namespace stow {

constexpr int kRotationBlock = 64;

// Not inlined, or the compiler would fuse these products into the sums that follow, and round differently.
static __attribute__((noinline, unused)) void scale_inputs(const Weight& w, float* __restrict x) {
  const uint8_t* scales = w.input_scales;
  for (int64_t k = 0, columns = w.columns; k < columns; ++k) x[k] *= load<float>(scales + 4 * k);
}

// x = x H, in whole blocks and then in ever smaller ones.
static inline void hadamard(float* x, int64_t count) {
  for (int size = kRotationBlock; size > 1; size /= 2) {
    const float norm = float(1 / __builtin_sqrt(size));
    for (; count >= size; count -= size, x += size) {
      for (int step = 1; step < size; step *= 2) {
        for (int first = 0; first < size; first += 2 * step) {
          for (int k = first; k < first + step; ++k) {
            const float a = x[k], b = x[k + step];
            x[k] = a + b;
            x[k + step] = a - b;
          }
        }
      }
      for (int k = 0; k < size; ++k) x[k] *= norm;
    }
  }
}

}  // namespace stow
