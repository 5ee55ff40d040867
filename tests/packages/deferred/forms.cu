// Ways to write a kernel. test_lazy_builds.py compares each one's machine code with a full build's.
#include <cub/block/block_reduce.cuh>

#define DEFINE_KERNEL(name) \
  template <class T> __global__ void name(__grid_constant__ const T value, T* out)

DEFINE_KERNEL(from_a_macro) { *out = value * value; }

template <int N> __global__ void __launch_bounds__(N, 2) bounded(int* x) {
  __shared__ typename cub::BlockReduce<int, N>::TempStorage storage;
#pragma unroll
  for (int i = 0; i < 3; i++) x[i] = cub::BlockReduce<int, N>(storage).Sum(x[threadIdx.x]);
}

template <int N> __global__ void specialised(int* x) { *x = N; }
template <> __global__ void specialised<2>(int* x) { *x = '}'; }

__global__ void overloaded(float* x);
__global__ void overloaded(float* x) { *x += 1; }
__global__ void overloaded(double* x) { *x += 2; }
extern "C" __global__ auto trailing(int* x) -> void {
  if (*x) goto end;
  *x = 5;
end:;
}

namespace {
__device__ __noinline__ float helper(float x) { return x * 3; }
__global__ void unnamed(float* x) {
  extern __shared__ float dynamic[];
  dynamic[threadIdx.x] = helper(*x);
  __syncthreads();
  *x = dynamic[0];
}
}  // namespace

template <class F, class... Rest> __global__ void apply(F function, int* x, Rest... rest) {
  *x = function((*x + ... + rest));
}

void launch(int* x, int n) {
  from_a_macro<<<1, 1>>>(2, x);
  bounded<64><<<1, 64>>>(x);
  bounded<128><<<1, 128>>>(x);
  specialised<1><<<1, 1>>>(x);
  specialised<2><<<1, 1>>>(x);
  unnamed<<<1, 1, 4>>>(nullptr);
  apply<<<1, 1>>>([=] __device__(int value) { return value + n; }, x);
  apply<<<1, 1>>>([=] __device__(int value) { return value - n; }, x);
  apply<<<1, 1>>>([=] __host__ __device__(int value) { return value * n; }, x, 1, 2);
}
