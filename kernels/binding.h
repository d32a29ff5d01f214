// What the two files that know PyTorch share: owned tensor handles, and linear on top of them.
#pragma once

#include <memory>
#include <stdexcept>

#include "shim.h"

#define STOW_EXPORT extern "C" __attribute__((visibility("default")))

namespace stow {

inline void ok(AOTITorchError error) {
  if (error) throw std::runtime_error(torch_exception_get_what_without_backtrace());
}

struct Release {
  void operator()(AtenTensorHandle tensor) const { aoti_torch_delete_tensor_object(tensor); }
};
using Tensor = std::unique_ptr<AtenTensorOpaque, Release>;

bool on_cpu(AtenTensorHandle tensor);

// The arguments are borrowed and not trusted. `zeros`, `bias` and `input_scales` may be null.
Tensor linear_op(AtenTensorHandle x, AtenTensorHandle codes, AtenTensorHandle scales, AtenTensorHandle zeros,
                 AtenTensorHandle bias, int64_t bits, int64_t group_size, int64_t rows, int64_t columns,
                 AtenTensorHandle input_scales);

}  // namespace stow
