// The part of PyTorch's stable C interface that the bindings use. Declaring it here lets the package
// build without PyTorch; a test compiles these prototypes together with the installed headers.
#pragma once

#include <cstdint>

extern "C" {

struct AtenTensorOpaque;
struct TorchLibraryOpaque;
using AtenTensorHandle = AtenTensorOpaque*;
using TorchLibraryHandle = TorchLibraryOpaque*;
using StableIValue = uint64_t;
using AOTITorchError = int32_t;

int32_t aoti_torch_device_type_cpu();
int32_t aoti_torch_dtype_uint8();
int32_t aoti_torch_dtype_int8();
int32_t aoti_torch_dtype_int32();
int32_t aoti_torch_dtype_int64();
int32_t aoti_torch_dtype_bfloat16();
int32_t aoti_torch_dtype_float16();
int32_t aoti_torch_dtype_float32();
int32_t aoti_torch_dtype_float64();
int32_t torch_tag_pt2_compliant_tag();

AOTITorchError aoti_torch_get_dim(AtenTensorHandle, int64_t*);
AOTITorchError aoti_torch_get_sizes(AtenTensorHandle, int64_t**);
AOTITorchError aoti_torch_get_dtype(AtenTensorHandle, int32_t*);
AOTITorchError aoti_torch_get_device_type(AtenTensorHandle, int32_t*);
AOTITorchError aoti_torch_is_contiguous(AtenTensorHandle, bool*);
AOTITorchError torch_get_const_data_ptr(AtenTensorHandle, const void**);
AOTITorchError torch_get_mutable_data_ptr(AtenTensorHandle, void**);
AOTITorchError aoti_torch_empty_strided(int64_t dims, const int64_t* sizes, const int64_t* strides,
                                        int32_t dtype, int32_t device_type, int32_t device_index,
                                        AtenTensorHandle*);
AOTITorchError aoti_torch_copy_(AtenTensorHandle to, AtenTensorHandle from, int32_t non_blocking);
AOTITorchError aoti_torch_delete_tensor_object(AtenTensorHandle);
bool aoti_torch_grad_mode_is_enabled();
AOTITorchError torch_delete_stable_ivalue(StableIValue*);
const char* torch_exception_get_what_without_backtrace();

AOTITorchError torch_get_num_threads(uint32_t*);
AOTITorchError torch_parallel_for(int64_t begin, int64_t end, int64_t grain,
                                  void (*)(int64_t, int64_t, void*), void*);

AOTITorchError aoti_torch_library_init_fragment(const char* space, const char* file, uint32_t line,
                                                TorchLibraryHandle*);
AOTITorchError aoti_torch_library_init_impl(const char* space, const char* key, const char* file,
                                            uint32_t line, TorchLibraryHandle*);
AOTITorchError torch_library_def_with_tags(TorchLibraryHandle, const char* schema, const int32_t* tags,
                                           int32_t count);
AOTITorchError torch_library_impl(TorchLibraryHandle, const char* name,
                                  void (*)(StableIValue*, uint64_t, uint64_t), uint64_t built_for_version);

}  // extern "C"
