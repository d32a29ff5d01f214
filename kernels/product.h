// Linear layers for the decoder, whose sizes are already checked and whose values are float32.
#pragma once

#include <initializer_list>

#include "path.h"

namespace stow {

struct Product {
  Weight weight;
  const float* bias;  // or null
  float* out;
};

// Multiplies the same tokens by several weights. A single token takes a single launch for all of them.
void multiply_all(const float* x, int64_t tokens, std::initializer_list<Product> products, const Path& path,
                  const Pool& pool);

}  // namespace stow
