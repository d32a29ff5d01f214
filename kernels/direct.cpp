// Linear as a Python function. Going through torch.ops takes longer than a small layer does.
//
// It only ever saves time. Where the dispatcher has anything to add, or anything is wrong, it answers None,
// and the caller takes the op, which also words the errors.
#include "binding.h"
#include "python_abi.h"

namespace stow {
namespace {

// An object whose attribute `name` is expected to be `value`.
struct Flag {
  PyObject *object, *name, *value;

  bool holds() const {
    PyObject* found = PyObject_GetAttr(object, name);
    Py_DecRef(found);
    return found == value;
  }
};

// Filled in by torchstow/quant/direct.py, which declares the same fields.
struct Host {
  PyObject *none, *false_, *tensor_type, *parameter_type, *requires_grad;  // the last is that word
  Flag quiet[2];
  const uint64_t* (*thread_keys)();
  uint64_t harmless_keys;
  bool (*is_neg)(AtenTensorHandle tensor);
  // From torch 2.14 on, the stable torch_tensor_from_pyobject and torch_tensor_to_pyobject.
  AOTITorchError (*from_python)(void* object, AtenTensorHandle* tensor);
  AOTITorchError (*to_python)(AtenTensorHandle tensor, void* type, void** object);
  // For 2.13, what they do: where a tensor lies in its Python object, and the function that makes one.
  ssize_t offset;
  PyObject* (*wrap)(AtenTensorHandle tensor);
} host;

// Whether nothing on this thread intercepts or watches operators.
bool is_idle() {
  static thread_local const uint64_t* keys = nullptr;
  if (!keys) keys = host.thread_keys();
  return keys && !(*keys & ~host.harmless_keys) && host.quiet[0].holds() && host.quiet[1].holds();
}

// A subclass has its own idea of every op.
bool is_plain(PyObject* object) {
  PyObject* type = PyObject_Type(object);
  Py_DecRef(type);
  return type == host.tensor_type || type == host.parameter_type;
}

bool needs_gradient(PyObject* object) { return !Flag{object, host.requires_grad, host.false_}.holds(); }

AtenTensorHandle unwrap(PyObject* object, Tensor& owner) {
  AtenTensorHandle handle;
  ok(host.from_python ? host.from_python(object, &handle)
                      : aoti_torch_new_tensor_handle(
                            reinterpret_cast<AtenTensorHandle>(reinterpret_cast<char*>(object) + host.offset),
                            &handle));
  owner.reset(handle);
  return handle;
}

PyObject* wrap(const Tensor& tensor) {
  if (!host.to_python) return host.wrap(tensor.get());
  void* object;
  ok(host.to_python(tensor.get(), nullptr, &object));
  return static_cast<PyObject*>(object);
}

class WithoutGil {
 public:
  ~WithoutGil() noexcept(false) { PyEval_RestoreThread(state_); }  // at exit, this unwinds a daemon thread

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

enum { kX, kCodes, kScales, kZeros, kBias, kSizes, kArguments };

PyObject* try_linear(PyObject* const* arguments) {
  const bool learning = aoti_torch_grad_mode_is_enabled();
  Tensor owners[kSizes];
  AtenTensorHandle tensors[kSizes] = {};
  for (int i = 0; i < kSizes; ++i) {
    if (i >= kZeros && arguments[i] == host.none) continue;
    if (!is_plain(arguments[i])) return nullptr;
    if (learning && (i == kX || i == kBias) && needs_gradient(arguments[i])) return nullptr;
    tensors[i] = unwrap(arguments[i], owners[i]);
    // A lazily negated tensor has its sign in a flag, and not in its data.
    if (!on_cpu(tensors[i]) || host.is_neg(tensors[i])) return nullptr;
  }
  int64_t sizes[4];  // bits, group_size, rows, columns
  for (int i = 0; i < 4; ++i) {
    PyObject* size = PyTuple_GetItem(arguments[kSizes], i);
    if (!size || (sizes[i] = PyLong_AsLongLong(size)) < 0) return nullptr;
  }
  Tensor out;
  {
    const WithoutGil released;
    out = linear_op(tensors[kX], tensors[kCodes], tensors[kScales], tensors[kZeros], tensors[kBias], sizes[0],
                    sizes[1], sizes[2], sizes[3]);
  }
  return wrap(out);
}

PyObject* linear(PyObject*, PyObject* const* arguments, ssize_t count) {
  try {
    if (PyObject* out = count == kArguments && is_idle() ? try_linear(arguments) : nullptr) return out;
  } catch (const std::exception&) {
  }
  PyErr_Clear();
  Py_IncRef(host.none);
  return host.none;
}

}  // namespace

// Returns the function. The caller holds the GIL. `owner` keeps all that the host points to alive.
STOW_EXPORT PyObject* torchstow_direct_linear(const void* given, PyObject* owner) {
  static FastMethod method = {"linear", linear};
  host = *static_cast<const Host*>(given);
  Py_IncRef(owner);  // for good, as the host is
  return PyCMethod_New(reinterpret_cast<PyMethodDef*>(&method), nullptr, nullptr, nullptr);
}

}  // namespace stow
