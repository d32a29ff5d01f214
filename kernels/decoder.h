// A whole Llama-style transformer on packed weights. lib/torchstow/llm/native_engine.py declares the
// same structs, checks every size, and keeps all that they point to alive.
#pragma once

#include "kernels.h"

namespace stow {

struct Matrix {
  const void *codes, *scales, *zeros, *input_scales;  // without codes, there is no such matrix
  const float* bias;
  int64_t bits, group_size, rows, columns, wide_scales;
};

struct Layer {
  Matrix query, key, value, output, gate, up, down;
  const float *attention_norm, *mlp_norm;
  const float *query_norm, *key_norm;  // of each head, or null
  int64_t window;                      // how many positions a token sees, its own included
  int64_t rotary;                      // whether queries and keys are turned by their position
};

struct Transformer {
  const Layer* layers;
  Matrix embedding, head;
  const float* norm;
  const float *cos, *sin;   // [capacity][head_size / 2]
  uint16_t *keys, *values;  // [depth][key_heads][capacity][head_size, padded]; see attention.h
  int64_t depth, width, heads, key_heads, head_size, capacity;
  float epsilon, scaling;
};

// Adds `count` tokens to the cache, from `position` on. `hidden` is [count][width]: the tokens' embeddings,
// or room for them if the model has an embedding. If `out` is not null, it gets the last token's logits; or,
// if the model has no head, what a head would be given.
void decode(const Transformer& model, const int64_t* tokens, float* hidden, int64_t count, int64_t position,
            float* out, const Pool& pool);

}  // namespace stow
