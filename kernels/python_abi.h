// The part of CPython's stable ABI that direct.cpp uses. As with shim.h, declaring it here spares the
// build the headers, and a test compares the two. The symbols are weak, so loading needs no interpreter.
#pragma once

#include <sys/types.h>

#define STOW_WEAK __attribute__((weak, visibility("default")))

extern "C" {

using PyObject = struct _object;
using PyTypeObject = struct _typeobject;
using PyThreadState = struct _ts;
struct PyMethodDef;

STOW_WEAK void Py_IncRef(PyObject*);
STOW_WEAK void Py_DecRef(PyObject*);
STOW_WEAK PyObject* PyObject_Type(PyObject*);
STOW_WEAK PyObject* PyObject_GetAttr(PyObject*, PyObject* name);
STOW_WEAK PyObject* PyTuple_GetItem(PyObject*, ssize_t);
STOW_WEAK long long PyLong_AsLongLong(PyObject*);
STOW_WEAK void PyErr_Clear();
STOW_WEAK PyThreadState* PyEval_SaveThread();
STOW_WEAK void PyEval_RestoreThread(PyThreadState*);
STOW_WEAK PyObject* PyCMethod_New(PyMethodDef*, PyObject* self, PyObject* module, PyTypeObject*);

}  // extern "C"

namespace stow {

// A PyMethodDef for the calling convention METH_FASTCALL.
struct FastMethod {
  const char* name;
  PyObject* (*function)(PyObject* self, PyObject* const* arguments, ssize_t count);
  int flags = 0x80;
  const char* doc = nullptr;
};

}  // namespace stow
