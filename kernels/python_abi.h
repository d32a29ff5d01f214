// The part of CPython's stable ABI that direct.cpp uses. As with shim.h, declaring it here spares the
// build the headers, and a test compares the two. The symbols are weak, so loading needs no interpreter.
#pragma once

#include <sys/types.h>

#include <memory>
#include <stdexcept>

#define STOW_WEAK __attribute__((weak, visibility("default")))

extern "C" {

using PyObject = struct _object;
using PyTypeObject = struct _typeobject;
using PyThreadState = struct _ts;
struct PyMethodDef;

STOW_WEAK void Py_IncRef(PyObject*);
STOW_WEAK void Py_DecRef(PyObject*);
STOW_WEAK PyObject* PyObject_Type(PyObject*);
STOW_WEAK int PyObject_IsTrue(PyObject*);
STOW_WEAK PyObject* PyObject_GetAttr(PyObject*, PyObject* name);
STOW_WEAK PyObject* PyObject_Vectorcall(PyObject*, PyObject* const* arguments, size_t, PyObject* keywords);
STOW_WEAK ssize_t PyTuple_Size(PyObject*);
STOW_WEAK PyObject* PyTuple_GetItem(PyObject*, ssize_t);
STOW_WEAK long long PyLong_AsLongLong(PyObject*);
STOW_WEAK void PyErr_Clear();
STOW_WEAK PyThreadState* PyEval_SaveThread();
STOW_WEAK void PyEval_RestoreThread(PyThreadState*);
STOW_WEAK PyObject* PyCMethod_New(PyMethodDef*, PyObject* self, PyObject* module, PyTypeObject*);

}  // extern "C"

namespace stow {

// A PyMethodDef for the calling convention METH_FASTCALL | METH_KEYWORDS.
struct FastMethod {
  const char* name;
  PyObject* (*function)(PyObject* self, PyObject* const* arguments, ssize_t count, PyObject* keywords);
  int flags = 0x82;
  const char* doc = nullptr;
};

// Throws for null, and leaves Python's error set.
inline PyObject* checked(PyObject* object) {
  if (!object) throw std::runtime_error("a Python call failed");
  return object;
}

struct DecRef {
  void operator()(PyObject* object) const { Py_DecRef(object); }
};
using Object = std::unique_ptr<PyObject, DecRef>;

inline Object own(PyObject* object) { return Object(checked(object)); }
inline PyObject* item(PyObject* tuple, ssize_t index) { return checked(PyTuple_GetItem(tuple, index)); }

class WithoutGil {
 public:
  ~WithoutGil() noexcept(false) { PyEval_RestoreThread(state_); }  // at exit, this unwinds a daemon thread

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

}  // namespace stow
