#include <cuda_fp16.h>

__global__ void add(__half* a, const __half* b) { a[0] = a[0] + b[0]; }

extern "C" int value() {
  __half three = 3.0f, four = 4.0f;
  return float(three + four);
}
