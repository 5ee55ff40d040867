// Makes a module whose `launch(address)` runs the source's kernel on 32 floats, as one warp.
#include <Python.h>

__global__ void kernel(float* x);

static PyObject* launch(PyObject*, PyObject* address) {
  kernel<<<1, 32>>>(static_cast<float*>(PyLong_AsVoidPtr(address)));
  cudaError_t error = cudaGetLastError();
  if (error != cudaSuccess) return PyErr_Format(PyExc_RuntimeError, "%s", cudaGetErrorString(error));
  Py_RETURN_NONE;
}

static PyMethodDef methods[] = {{"launch", launch, METH_O, nullptr}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "kernels", nullptr, -1, methods};

#define JOIN(a, b) a##b
#define INIT_FUNCTION(name) JOIN(PyInit_, name)
PyMODINIT_FUNC INIT_FUNCTION(TORCH_EXTENSION_NAME)() { return PyModule_Create(&definition); }
