// Kept free of TensorFlow's headers, which take nvcc over a minute per target.
#include "add_one.h"

static __global__ void add_one_kernel(const float* x, float* y, int64_t count) {
  const int64_t i = blockIdx.x * int64_t{blockDim.x} + threadIdx.x;
  if (i < count) y[i] = x[i] + kStep;
}

const char* add_one_on_gpu(const float* x, float* y, int64_t count, cudaStream_t stream) {
  if (count > 0) add_one_kernel<<<(count + 255) / 256, 256, 0, stream>>>(x, y, count);
  const cudaError_t status = cudaGetLastError();
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}
