// The front of IntxTensor.__torch_function__. It runs a plain linear layer at once, because Python and
// PyTorch's dispatcher take longer than a small layer does.
//
// It only ever saves time. Where the dispatcher has anything to add, or anything is wrong, the call goes
// on to the method written in Python, and from there to the op, which also words the errors.
#include "binding.h"
#include "python_abi.h"

namespace stow {
namespace {

Object attribute(PyObject* object, PyObject* name) { return own(PyObject_GetAttr(object, name)); }

// Filled in by torchstow/quant/backends/direct.py, which declares the same fields.
struct Host {
  PyObject *none, *false_, *tensor, *parameter, *linear, *addmm;
  struct {
    PyObject *requires_grad, *codes, *scales, *zeros, *input_scales, *geometry, *direct_call;
  } names;
  struct {
    PyObject *module, *name, *value;
  } quiet[2];
  const uint64_t* (*thread_keys)();
  uint64_t harmless_keys, autocast_key;
  bool (*is_neg)(AtenTensorHandle tensor);
  // From torch 2.14 on, the stable torch_tensor_from_pyobject and torch_tensor_to_pyobject.
  AOTITorchError (*from_python)(void* object, AtenTensorHandle* tensor);
  AOTITorchError (*to_python)(AtenTensorHandle tensor, void* type, void** object);
  // For 2.13: where a tensor lies in its Python object, and the function that moves one into a new object.
  ssize_t offset;
  PyObject* (*wrap)(AtenTensorHandle tensor);
} host;

// Whether nothing on this thread intercepts or watches operators.
bool is_idle() {
  static thread_local const uint64_t* keys = nullptr;
  if (!keys) keys = host.thread_keys();
  for (const auto& flag : host.quiet) {
    if (attribute(flag.module, flag.name).get() != flag.value) return false;
  }
  // The first word has the keys that were added. Autocast works by changing the second, the excluded ones.
  return keys && !(keys[0] & ~host.harmless_keys) && !(keys[1] & host.autocast_key);
}

// A subclass has its own idea of every op.
bool is_plain(PyObject* object) {
  const Object type = own(PyObject_Type(object));
  return type.get() == host.tensor || type.get() == host.parameter;
}

// The handle lasts as long as the object and `owner` both do.
AtenTensorHandle unwrap(PyObject* object, Tensor& owner) {
  auto handle = reinterpret_cast<AtenTensorHandle>(reinterpret_cast<char*>(object) + host.offset);
  if (host.from_python) {
    ok(host.from_python(object, &handle));
    owner.reset(handle);
  }
  return handle;
}

// A handle leads to a pointer to the tensor's sizes and flags, which a layer's last call has left far
// from the cache. Fetching them all at once saves 2% of a tiny layer, and a wrong address does no harm.
void prefetch(AtenTensorHandle tensor) {
  const char* fields = *reinterpret_cast<const char* const*>(tensor);
  for (int line = 0; line < 4; ++line) __builtin_prefetch(fields + 64 * line);
}

PyObject* wrap(Tensor tensor) {
  if (!host.to_python) return host.wrap(tensor.get());
  void* object;
  ok(host.to_python(tensor.get(), nullptr, &object));
  return static_cast<PyObject*>(object);
}

// This and the next return null, or throw, to decline.
PyObject* multiply(PyObject* x, PyObject* weight, PyObject* bias) {
  enum { kX, kCodes, kScales, kZeros, kBias, kInputScales, kCount };
  const Object codes = attribute(weight, host.names.codes), scales = attribute(weight, host.names.scales),
               zeros = attribute(weight, host.names.zeros), geometry = attribute(weight, host.names.geometry),
               input_scales = attribute(weight, host.names.input_scales);
  PyObject* const objects[kCount] = {x, codes.get(), scales.get(), zeros.get(), bias, input_scales.get()};
  const bool learning = aoti_torch_grad_mode_is_enabled();
  Tensor owners[kCount];
  AtenTensorHandle tensors[kCount] = {};
  for (int i = 0; i < kCount; ++i) {
    if (i >= kZeros && objects[i] == host.none) continue;
    if (!is_plain(objects[i])) return nullptr;
    if (learning && (i == kX || i == kBias)) {
      if (attribute(objects[i], host.names.requires_grad).get() != host.false_) return nullptr;
    }
    tensors[i] = unwrap(objects[i], owners[i]);
    prefetch(tensors[i]);
  }
  int64_t sizes[4];  // bits, group_size, rows, columns
  for (int i = 0; i < 4; ++i) {
    if ((sizes[i] = PyLong_AsLongLong(item(geometry.get(), i))) < 0) return nullptr;
  }
  for (AtenTensorHandle tensor : tensors) {
    // linear_op would refuse another device too, but with an exception on every call. A lazily negated
    // tensor has its sign in a flag, and not in its data.
    if (tensor && (!on_cpu(tensor) || host.is_neg(tensor))) return nullptr;
  }
  Tensor out;
  {
    const WithoutGil released;
    out = linear_op(tensors[kX], tensors[kCodes], tensors[kScales], tensors[kZeros], tensors[kBias], sizes[0],
                    sizes[1], sizes[2], sizes[3], tensors[kInputScales]);
  }
  return wrap(std::move(out));
}

// linear(x, weight, bias), whose bias may be left out, or addmm(bias, x, weight).
PyObject* try_call(PyObject* cls, PyObject* function, PyObject* args) {
  const bool bias_first = function == host.addmm;
  const ssize_t count = PyTuple_Size(args);
  if (count != 3 && (count != 2 || bias_first)) return nullptr;
  PyObject *x = item(args, bias_first), *weight = item(args, bias_first + 1);
  if (own(PyObject_Type(weight)).get() != cls) return nullptr;
  if (attribute(weight, host.names.direct_call).get() != function || !is_idle()) return nullptr;
  return multiply(x, weight, count == 2 ? host.none : item(args, bias_first ? 0 : 2));
}

// The arguments are (cls, function, types, args) and perhaps kwargs.
PyObject* torch_function(PyObject* general, PyObject* const* arguments, ssize_t count, PyObject* keywords) {
  const bool positional = !keywords && (count == 4 || count == 5);
  if (positional && (arguments[1] == host.linear || arguments[1] == host.addmm)) {
    try {
      if (count == 4 || PyObject_IsTrue(arguments[4]) == 0) {
        if (PyObject* out = try_call(arguments[0], arguments[1], arguments[3])) return out;
      }
    } catch (const std::exception&) {
    }
    PyErr_Clear();
  }
  return PyObject_Vectorcall(general, arguments, count, keywords);
}

}  // namespace

// Returns a function to use in place of `general`. The caller holds the GIL, and `owner` keeps all that
// the host points to alive.
STOW_EXPORT PyObject* torchstow_in_front_of(PyObject* general, const void* given, PyObject* owner) {
  static FastMethod method = {"__torch_function__", torch_function};
  host = *static_cast<const Host*>(given);
  Py_IncRef(owner);  // for good, as the host is
  return PyCMethod_New(reinterpret_cast<PyMethodDef*>(&method), general, nullptr, nullptr);
}

}  // namespace stow
