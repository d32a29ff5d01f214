// Binds the kernels to PyTorch as torch.ops.torchstow.*, through its stable C interface.
#include <algorithm>

#include "binding.h"
#include "decoder.h"
#include "kernels.h"
#include "scratch.h"

namespace stow {
namespace {

constexpr uint64_t kBuiltForTorch = uint64_t{2} << 56 | uint64_t{13} << 48;

// A boxed function owns its arguments. An optional one arrives in a box of its own, or as null.
Tensor take(StableIValue value) { return Tensor(reinterpret_cast<AtenTensorHandle>(value)); }

Tensor take_optional(StableIValue value) {
  StableIValue* box = reinterpret_cast<StableIValue*>(value);
  if (!box) return nullptr;
  Tensor tensor = take(*box);
  torch_delete_stable_ivalue(box);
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
  AtenTensorHandle tensor;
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

  Argument(AtenTensorHandle tensor) {
    if (!tensor) return;
    int64_t* sizes;
    bool contiguous;
    if (!on_cpu(tensor)) throw std::invalid_argument("all tensors must be on one device");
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

// A rotated op has the input scales as one more argument.
template <bool Rotated>
void boxed_linear(StableIValue* stack, uint64_t, uint64_t) {
  const Tensor x = take(stack[0]), codes = take(stack[1]), scales = take(stack[2]);
  const Tensor zeros = take_optional(stack[3]), bias = take_optional(stack[4]);
  const Tensor input_scales = Rotated ? take(stack[9]) : nullptr;
  Tensor out = linear_op(x.get(), codes.get(), scales.get(), zeros.get(), bias.get(), stack[5], stack[6],
                         stack[7], stack[8], input_scales.get());
  stack[0] = reinterpret_cast<StableIValue>(out.release());
}

template <bool Rotated>
void boxed_embedding(StableIValue* stack, uint64_t, uint64_t) {
  const Tensor owned[] = {take(stack[0]), take(stack[1]), take(stack[2]), take_optional(stack[3]),
                          Rotated ? take(stack[8]) : nullptr};
  const Argument indices = owned[0].get(), codes = owned[1].get(), scales = owned[2].get(),
                 zeros = owned[3].get(), input_scales = owned[4].get();
  const Packed weight{
      codes,       scales, zeros, int64_t(stack[4]), int64_t(stack[5]), int64_t(stack[6]), int64_t(stack[7]),
      input_scales};
  check_embedding(indices, weight);
  Tensor out = empty(indices, indices.dims, weight.columns, aoti_torch_dtype_float32());
  embedding(indices, weight, static_cast<float*>(data_of(out)), torch_pool());
  stack[0] = reinterpret_cast<StableIValue>(out.release());
}

void boxed_search_grids(StableIValue* stack, uint64_t, uint64_t) {
  const Tensor owned = take(stack[0]);
  const Argument groups = owned.get();
  const Rounding how{int64_t(stack[1]), bool(stack[2] & 1), bool(stack[3] & 1)};
  check_search(groups, how);
  Tensor out = empty(groups, 2, 2, groups.dtype);
  search_grids(groups, how, static_cast<float*>(data_of(out)), torch_pool());
  stack[0] = reinterpret_cast<StableIValue>(out.release());
}

bool register_ops() {
  const std::string linear = "(Tensor x, Tensor codes, Tensor scales, Tensor? zeros, Tensor? bias, ",
                    embedding = "(Tensor indices, Tensor codes, Tensor scales, Tensor? zeros, ",
                    sizes = "int bits, int group_size, int rows, int columns",
                    rotated = ", Tensor input_scales";
  const int32_t tag = torch_tag_pt2_compliant_tag();
  TorchLibraryHandle schemas, cpu;  // never released: the ops last as long as the process
  const auto define = [&](const char* name, const std::string& arguments, auto function) {
    return !torch_library_def_with_tags(schemas, (name + arguments + ") -> Tensor").c_str(), &tag, 1) &&
           !torch_library_impl(cpu, name, function, kBuiltForTorch);
  };
  return !aoti_torch_library_init_fragment("torchstow", "binding.cpp", __LINE__, &schemas) &&
         !aoti_torch_library_init_impl("torchstow", "CPU", "binding.cpp", __LINE__, &cpu) &&
         define("linear", linear + sizes, boxed_linear<false>) &&
         define("rotated_linear", linear + sizes + rotated, boxed_linear<true>) &&
         define("embedding", embedding + sizes, boxed_embedding<false>) &&
         define("rotated_embedding", embedding + sizes + rotated, boxed_embedding<true>) &&
         define("search_grids", "(Tensor groups, int bits, bool zero_point, bool positive_scales",
                boxed_search_grids);
}

}  // namespace

bool on_cpu(AtenTensorHandle tensor) {
  int32_t device;
  ok(aoti_torch_get_device_type(tensor, &device));
  return device == aoti_torch_device_type_cpu();
}

Tensor linear_op(AtenTensorHandle x, AtenTensorHandle codes, AtenTensorHandle scales, AtenTensorHandle zeros,
                 AtenTensorHandle bias, int64_t bits, int64_t group_size, int64_t rows, int64_t columns,
                 AtenTensorHandle input_scales) {
  const Argument input = x, addend = bias, parts[] = {codes, scales, zeros, input_scales};
  const Packed weight{parts[0], parts[1], parts[2], bits, group_size, rows, columns, parts[3]};
  check_linear(input, weight, addend);
  Tensor out = empty(input, input.dims - 1, rows, input.dtype);
  linear(input, weight, addend, data_of(out), torch_pool());
  return out;
}

// Defines the ops, once however often it is called. Returns whether that worked.
STOW_EXPORT bool torchstow_register() {
  static const bool registered = register_ops();
  return registered;
}

// `decode`, for ctypes. It returns false if it runs out of memory: its caller has checked all else.
STOW_EXPORT bool torchstow_decode(const Transformer* model, const int64_t* tokens, float* hidden,
                                  int64_t count, int64_t position, float* out) {
  try {
    decode(*model, tokens, hidden, count, position, out, torch_pool());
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
