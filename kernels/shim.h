// The part of PyTorch's stable C interface that the binding uses. Nothing is linked against PyTorch: each
// function is looked up when the library is loaded, so it builds without PyTorch, on any system, and one
// binary serves every release. A test compares these types with the installed headers.
#pragma once

#include <cstdint>

struct AtenTensorOpaque;
struct TorchLibraryOpaque;

namespace stow {

using Handle = AtenTensorOpaque*;
using Library = TorchLibraryOpaque*;
using Boxed = uint64_t;  // a StableIValue
using Error = int32_t;

// clang-format off
#define STOW_TORCH_FUNCTIONS(F)                                                                              \
  F(aoti_torch_device_type_cpu, int32_t())                                                                   \
  F(aoti_torch_dtype_uint8, int32_t())                                                                       \
  F(aoti_torch_dtype_int8, int32_t())                                                                        \
  F(aoti_torch_dtype_int32, int32_t())                                                                       \
  F(aoti_torch_dtype_int64, int32_t())                                                                       \
  F(aoti_torch_dtype_bfloat16, int32_t())                                                                    \
  F(aoti_torch_dtype_float16, int32_t())                                                                     \
  F(aoti_torch_dtype_float32, int32_t())                                                                     \
  F(aoti_torch_dtype_float64, int32_t())                                                                     \
  F(aoti_torch_get_dim, Error(Handle, int64_t*))                                                             \
  F(aoti_torch_get_sizes, Error(Handle, int64_t**))                                                          \
  F(aoti_torch_get_dtype, Error(Handle, int32_t*))                                                           \
  F(aoti_torch_get_device_type, Error(Handle, int32_t*))                                                     \
  F(aoti_torch_is_contiguous, Error(Handle, bool*))                                                          \
  F(torch_get_const_data_ptr, Error(Handle, const void**))                                                   \
  F(torch_get_mutable_data_ptr, Error(Handle, void**))                                                       \
  F(aoti_torch_empty_strided, Error(int64_t dims, const int64_t* sizes, const int64_t* strides,              \
                                    int32_t dtype, int32_t device_type, int32_t device_index, Handle*))      \
  F(aoti_torch_copy_, Error(Handle to, Handle from, int32_t non_blocking))                                   \
  F(aoti_torch_delete_tensor_object, Error(Handle))                                                          \
  F(aoti_torch_check, void(bool, const char* function, const char* file, uint32_t line, const char* what))   \
  F(torch_get_num_threads, Error(uint32_t*))                                                                 \
  F(torch_parallel_for, Error(int64_t begin, int64_t end, int64_t grain,                                     \
                              void (*)(int64_t, int64_t, void*), void*))                                     \
  F(aoti_torch_library_init_impl, Error(const char* space, const char* key, const char* file, uint32_t line, \
                                        Library*))                                                           \
  F(torch_library_impl, Error(Library, const char* name, void (*)(Boxed*, uint64_t, uint64_t),               \
                              uint64_t built_for_version))

// These are null before torch 2.13.
#define STOW_NEWER_TORCH_FUNCTIONS(F)                                                                        \
  F(torch_delete_stable_ivalue, Error(Boxed*))                                                               \
  F(torch_exception_get_what_without_backtrace, const char*())
// clang-format on

}  // namespace stow
