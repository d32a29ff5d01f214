// Defines the parts of a Path for the including file's `Isa`. common.h says what that holds.
#pragma once

#include "blocked.h"
#include "dequantize.h"
#include "quantize.h"
#include "stream.h"
#include "transformer.h"

namespace stow {
namespace {

void multiply(const Job& job, int64_t first_block, int64_t end_block, int64_t first_token,
              int64_t end_token) {
  const auto kernel = streams(job, end_token - first_token) ? stream : blocked<VectorTiles>;
  kernel(job, first_block, end_block, first_token, end_token);
}

}  // namespace
}  // namespace stow
