// A whole Llama-style transformer on packed weights. lib/torchstow/llm/native_engine.py declares the
// same structs, checks every size, and keeps all that they point to alive.
#pragma once

#include "kernels.h"

namespace stow {

struct Matrix {
  const void *codes, *scales, *zeros, *input_scales;  // without codes, there is no such matrix
  const float* bias;
  int64_t bits, group_size, rows, columns, wide_scales, weight_only;
};

struct Layer {
  Matrix query, key, value, output, gate, up, down;
  const float *attention_norm, *mlp_norm;
  const float *query_norm, *key_norm;                  // of each head, or null
  const float *after_attention_norm, *after_mlp_norm;  // or null
  int64_t window;                                      // how many positions a token sees, its own included
  int64_t rotation;  // which table of angles turns its queries and keys, or -1 for none
};

struct Transformer {
  const Layer* layers;
  Matrix embedding, head;
  const float* norm;
  int64_t depth, width, heads, key_heads, head_size;
  int64_t rotary_size;  // how many of a head's first features are turned
  int64_t gelu;         // whether the gates are GELU, and not SiLU
  float epsilon, scaling;
};

// One text's share of a pass: `count` tokens are added to its cache, from `position` on.
struct Text {
  uint16_t *keys, *values;  // [depth][key_heads][capacity][head_size, padded]; see attention.h
  const float* angles;      // [tables][capacity][cosines, sines][rotary_size / 2]
  int64_t capacity, position, count;
  int64_t outputs;  // how many of those tokens, the last ones, need their logits
};

// Runs the new tokens of several texts, which lie one text after another. `hidden` is [tokens][width]: their
// embeddings, or room for them if the model has an embedding. `out` gets a row of logits for each output; or,
// if the model has no head, what a head would be given.
//
// A token's result is the same to the last bit however the tokens are shared among passes and threads.
void decode(const Transformer& model, const std::vector<Text>& texts, const int64_t* tokens, float* hidden,
            float* out, const Pool& pool);

}  // namespace stow
