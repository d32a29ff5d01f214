// Gives torch.ops.torchstow.* their CPU kernels, through PyTorch's stable C interface. quant/ops.py defines
// the ops, and quant/backends/native.py loads this library.
#include <algorithm>
#include <memory>
#include <stdexcept>
#include <type_traits>

#include "decoder.h"
#include "kernels.h"
#include "scratch.h"
#include "shim.h"

#if defined(_WIN32)
#define STOW_EXPORT extern "C" __declspec(dllexport)
#else
#define STOW_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace stow {
namespace {

constexpr uint64_t kBuiltForTorch = uint64_t{2} << 56 | uint64_t{11} << 48;

#define STOW_DECLARE(name, ...) std::add_pointer_t<__VA_ARGS__> name;
STOW_TORCH_FUNCTIONS(STOW_DECLARE)
STOW_NEWER_TORCH_FUNCTIONS(STOW_DECLARE)
void (*free_for_torch)(void*);  // of PyTorch's C runtime, which on Windows may not be ours

void ok(Error error) {
  if (!error) return;
  const auto what = torch_exception_get_what_without_backtrace;
  throw std::runtime_error(what ? what() : "PyTorch could not allocate or read a tensor");
}

struct Release {
  void operator()(Handle tensor) const { aoti_torch_delete_tensor_object(tensor); }
};
using Tensor = std::unique_ptr<AtenTensorOpaque, Release>;

// A boxed function owns its arguments. An optional one arrives in a box of its own, or as null.
Tensor take(Boxed value) { return Tensor(reinterpret_cast<Handle>(value)); }

Tensor take_optional(Boxed value) {
  Boxed* box = reinterpret_cast<Boxed*>(value);
  if (!box) return nullptr;
  Tensor tensor = take(*box);
  if (torch_delete_stable_ivalue) {
    torch_delete_stable_ivalue(box);
  } else {
    free_for_torch(box);
  }
  return tensor;
}

// A contiguous tensor whose shape is the first `leading` sizes of `like`, and then `last`.
Tensor empty(const Array& like, int64_t leading, int64_t last, int32_t dtype) {
  Scratch<int64_t, 16> memory(2 * (leading + 1));
  int64_t *shape = memory.get(), *strides = shape + leading + 1;
  *std::copy_n(like.shape, leading, shape) = last;
  strides[leading] = 1;
  for (int64_t i = leading; i > 0; --i) {
    strides[i - 1] = int64_t(uint64_t(strides[i]) * uint64_t(std::max<int64_t>(shape[i], 1)));
  }
  Handle tensor;
  ok(aoti_torch_empty_strided(leading + 1, shape, strides, dtype, aoti_torch_device_type_cpu(), 0, &tensor));
  return Tensor(tensor);
}

void* data_of(const Tensor& tensor) {
  void* data;
  ok(torch_get_mutable_data_ptr(tensor.get(), &data));
  return data;
}

Type type_of(int32_t dtype) {
  static const std::pair<int32_t, Type> types[] = {
      {aoti_torch_dtype_float32(), Type::kFloat32}, {aoti_torch_dtype_bfloat16(), Type::kBfloat16},
      {aoti_torch_dtype_uint8(), Type::kUint8},     {aoti_torch_dtype_int8(), Type::kInt8},
      {aoti_torch_dtype_int64(), Type::kInt64},     {aoti_torch_dtype_int32(), Type::kInt32},
      {aoti_torch_dtype_float16(), Type::kFloat16}, {aoti_torch_dtype_float64(), Type::kFloat64}};
  for (const auto& [known, type] : types) {
    if (known == dtype) return type;
  }
  return Type::kOther;
}

// A borrowed tensor, or null, as the kernels see it. Only a tensor that is not contiguous is copied.
struct Argument : Array {
  int32_t dtype = 0;
  Tensor copy;

  Argument(Handle tensor) {
    if (!tensor) return;
    int64_t* sizes;
    bool contiguous;
    int32_t device;
    ok(aoti_torch_get_device_type(tensor, &device));
    if (device != aoti_torch_device_type_cpu()) throw std::invalid_argument("tensors must be on one device");
    ok(aoti_torch_get_dim(tensor, &dims));
    ok(aoti_torch_get_sizes(tensor, &sizes));
    ok(aoti_torch_get_dtype(tensor, &dtype));
    ok(aoti_torch_is_contiguous(tensor, &contiguous));
    shape = sizes;
    type = type_of(dtype);
    if (!contiguous) {  // and so not a scalar
      copy = empty(*this, dims - 1, shape[dims - 1], dtype);
      ok(aoti_torch_copy_(copy.get(), tensor, 0));
    }
    ok(torch_get_const_data_ptr(contiguous ? tensor : copy.get(), &data));
  }
};

Pool torch_pool() {
  uint32_t threads;
  ok(torch_get_num_threads(&threads));
  return {threads, [](int64_t count, Pool::Body body, void* context) {
            ok(torch_parallel_for(0, count, 1, body, context));
          }};
}

// The ops. Each returns its result for the arguments on `stack`, in the order of its schema.

template <bool Refined>
Tensor linear_op(const Boxed* stack) {
  const Tensor owned[] = {take(stack[0]),          take(stack[1]),          take(stack[2]),
                          take_optional(stack[3]), take_optional(stack[4]), take_optional(stack[9])};
  const Argument x = owned[0].get(), codes = owned[1].get(), scales = owned[2].get(), zeros = owned[3].get(),
                 bias = owned[4].get(), input_scales = owned[5].get();
  const int64_t bits = stack[5], group_size = stack[6], rows = stack[7], columns = stack[8];
  const int terms = !Refined ? 1 : x.type < Type::kFloat32 ? 2 : 3;
  const Packed weight{codes, scales, zeros, bits, group_size, rows, columns, input_scales, terms};
  check_linear(x, weight, bias);
  Tensor out = empty(x, x.dims - 1, rows, x.dtype);
  linear(x, weight, bias, data_of(out), torch_pool());
  return out;
}

Tensor embedding_op(const Boxed* stack) {
  const Tensor owned[] = {take(stack[0]), take(stack[1]), take(stack[2]), take_optional(stack[3]),
                          take_optional(stack[8])};
  const Argument indices = owned[0].get(), codes = owned[1].get(), scales = owned[2].get(),
                 zeros = owned[3].get(), input_scales = owned[4].get();
  const int64_t bits = stack[4], group_size = stack[5], rows = stack[6], columns = stack[7];
  const Packed weight{codes, scales, zeros, bits, group_size, rows, columns, input_scales};
  check_embedding(indices, weight);
  Tensor out = empty(indices, indices.dims, columns, aoti_torch_dtype_float32());
  embedding(indices, weight, static_cast<float*>(data_of(out)), torch_pool());
  return out;
}

Tensor search_grids_op(const Boxed* stack) {
  const Tensor owned = take(stack[0]);
  const Argument groups = owned.get();
  const Rounding how{int64_t(stack[1]), bool(stack[2] & 1), bool(stack[3] & 1)};
  check_search(groups, how);
  Tensor out = empty(groups, 2, 2, groups.dtype);
  search_grids(groups, how, static_cast<float*>(data_of(out)), torch_pool());
  return out;
}

template <Tensor (*Op)(const Boxed*)>
void boxed(Boxed* stack, uint64_t, uint64_t) {
#if defined(__MINGW32__)
  // PyTorch is built with MSVC, which can't catch MinGW's exceptions. So PyTorch throws this one itself.
  char what[512] = {};
  try {
    stack[0] = reinterpret_cast<Boxed>(Op(stack).release());
    return;
  } catch (const std::exception& error) {
    std::string(error.what()).copy(what, sizeof what - 1);
  }
  aoti_torch_check(false, "torchstow", "binding.cpp", __LINE__, what);
#else
  stack[0] = reinterpret_cast<Boxed>(Op(stack).release());
#endif
}

}  // namespace

// Looks PyTorch's functions up with `find`, and registers the kernels. Returns null, or the name of the
// function that is missing or failed.
STOW_EXPORT const char* torchstow_bind(void* (*find)(const char* name), void (*free)(void*)) {
#define STOW_FIND(name, ...) name = reinterpret_cast<decltype(name)>(find(#name));
#define STOW_REQUIRE(name, ...) STOW_FIND(name, ) if (!name) return #name;
  STOW_TORCH_FUNCTIONS(STOW_REQUIRE)
  STOW_NEWER_TORCH_FUNCTIONS(STOW_FIND)
  free_for_torch = free;

  static Library cpu;  // never released: the kernels last as long as the process
  if (cpu) return nullptr;
  const bool failed = aoti_torch_library_init_impl("torchstow", "CPU", "binding.cpp", __LINE__, &cpu) ||
                      torch_library_impl(cpu, "linear", boxed<linear_op<false>>, kBuiltForTorch) ||
                      torch_library_impl(cpu, "refined_linear", boxed<linear_op<true>>, kBuiltForTorch) ||
                      torch_library_impl(cpu, "embedding", boxed<embedding_op>, kBuiltForTorch) ||
                      torch_library_impl(cpu, "search_grids", boxed<search_grids_op>, kBuiltForTorch);
  return failed ? "torch_library_impl" : nullptr;
}

// `decode`, for ctypes. It returns false if it runs out of memory: its caller has checked all else.
STOW_EXPORT bool torchstow_decode(const Transformer* model, const Text* texts, int64_t count,
                                  const int64_t* tokens, float* hidden, float* out) {
  try {
    decode(*model, {texts, texts + count}, tokens, hidden, out, torch_pool());
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

// The name of the index-th path that this CPU can run, fastest first, or null after the last.
STOW_EXPORT const char* torchstow_available_path(int index) {
  const auto names = path_names();
  return size_t(index) < names.size() ? names[index] : nullptr;
}

STOW_EXPORT const char* torchstow_current_path() { return path_name(); }
STOW_EXPORT bool torchstow_use_path(const char* name) { return use_path(name); }

}  // namespace stow
