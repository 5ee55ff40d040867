// Each way in which a kernel or device variable gets its name and its registration.
#include <cassert>
#include <cstdio>

__constant__ int table[2] = {1, 2};
static __device__ int counter;
__device__ __managed__ int shared_with_host;

namespace {
__global__ void anonymous_kernel(int* out) { *out = table[1] + counter++; }
}  // namespace

static __global__ void static_kernel(int* out) {
  assert(out != nullptr);
  printf("%d\n", shared_with_host);
}

template <class T>
__global__ void template_kernel(T* out) {
#if __CUDA_ARCH__ >= 900
  *out = 9;
#else
  *out = 8;
#endif
}

template <class F>
__global__ void lambda_kernel(F f) { f(); }

__global__ void plain_kernel() {}

void launch(int* out) {
  anonymous_kernel<<<1, 1>>>(out);
  static_kernel<<<1, 1>>>(out);
  template_kernel<<<1, 1>>>(out);
  template_kernel<<<1, 1>>>(reinterpret_cast<float*>(out));
  lambda_kernel<<<1, 1>>>([=] __device__ { *out = 1; });
}

extern "C" int value() { return 1; }
