// Exports `float run()`, and leaves torch's headers out, as they take long to compile.
#include <Python.h>
#include <cuda_runtime.h>

static float run();

// Memory that the host and the GPU share, with each number set to `value`.
static float* filled(int count, float value) {
  float* numbers = nullptr;
  if (cudaMallocManaged(&numbers, count * sizeof(float)) != cudaSuccess) abort();
  for (int i = 0; i < count; ++i) numbers[i] = value;
  return numbers;
}

static PyObject* call_run(PyObject*, PyObject*) { return PyFloat_FromDouble(run()); }
static PyMethodDef methods[] = {{"run", call_run, METH_NOARGS, nullptr}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "kernels", nullptr, -1, methods};
