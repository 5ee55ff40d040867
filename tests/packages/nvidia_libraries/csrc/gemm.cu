#include "module.h"

#include <cutlass/gemm/device/gemm.h>

// One element of the product of two 64 by 64 matrices, of twos and of threes: 384.
static float run() {
  using Rows = cutlass::layout::RowMajor;
  using Gemm = cutlass::gemm::device::Gemm<float, Rows, float, Rows, float, Rows>;
  const int n = 64;
  float *a = filled(n * n, 2), *b = filled(n * n, 3), *c = filled(n * n, 0);
  const Gemm::Arguments arguments({n, n, n}, {a, n}, {b, n}, {c, n}, {c, n}, {1, 0});
  if (Gemm()(arguments) != cutlass::Status::kSuccess) return -1;
  cudaDeviceSynchronize();
  return c[n * n - 1];
}

PyMODINIT_FUNC PyInit_gemm() { return PyModule_Create(&definition); }
