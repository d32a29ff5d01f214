// Linear layers on a given path, whose sizes are already checked.
#pragma once

#include <initializer_list>

#include "path.h"

namespace stow {

void linear(const Array& x, const Packed& weight, const Array& bias, void* out, const Path& path,
            const Pool& pool);

// One of the decoder's layers, whose values are float32.
struct Product {
  Weight weight;
  const float* bias;  // or null
  float* out;
};

// Multiplies the same tokens by several weights. A single token takes a single launch for all of them.
void multiply_all(const float* x, int64_t tokens, std::initializer_list<Product> products, const Path& path,
                  const Pool& pool);

}  // namespace stow
