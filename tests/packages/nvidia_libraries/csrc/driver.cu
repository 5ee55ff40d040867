#include "module.h"

#include <cuda.h>

__global__ void add_one(float* x) { *x += 1; }

// Launches the kernel through the driver API: 42.
static float run() {
  float* x = filled(1, 41);
  CUfunction function;
  if (cudaGetFuncBySymbol(&function, (const void*)add_one) != cudaSuccess) return -1;
  void* arguments[] = {&x};
  if (cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, nullptr, arguments, nullptr)) return -2;
  return cuStreamSynchronize(nullptr) ? -3 : *x;
}

PyMODINIT_FUNC PyInit_driver() { return PyModule_Create(&definition); }
