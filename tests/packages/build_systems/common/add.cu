#include <ATen/core/Tensor.h>
#include <c10/cuda/CUDAException.h>

__global__ void add_one_kernel(float* x) { x[threadIdx.x] += 1; }

void add_one(const at::Tensor& x) {
  add_one_kernel<<<1, x.numel()>>>(x.mutable_data_ptr<float>());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}
