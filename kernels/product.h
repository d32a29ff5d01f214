// One linear layer's call, in two halves, so that the decoder can multiply several layers in one launch.
#pragma once

#include "path.h"
#include "scratch.h"

namespace stow {

// Making one rounds the tokens. The arguments are those of `linear`, and must outlive it.
class Product {
 public:
  Product(const Weight& weight, const void* x, Type type, int64_t tokens, const void* bias, Type bias_type,
          void* out, const Path& path, const Pool& pool);
  Product(const Product&) = delete;

  void multiply(const Pool& pool) const;
  // The same for products of a single token each. The threads share all their rows as if of one weight.
  static void multiply_together(const Product* products, int count, const Pool& pool);

 private:
  const Path& path_;
  Job job_;
  Scratch<Grid, 8> grids_;
  Scratch<uint8_t, 6144> codes_;
  Scratch<float, 256> sums_;
};

}  // namespace stow
