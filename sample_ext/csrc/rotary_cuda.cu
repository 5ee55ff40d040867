#include <torch/extension.h>

#include <ATen/OpMathType.h>
#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>

#include "rotary.h"

template <typename T, typename Real>
__global__ void rotate_kernel(RotaryShape shape, const T* __restrict__ x,
                              const Real* __restrict__ cos, const Real* __restrict__ sin,
                              Real direction, T* __restrict__ out) {
  const int64_t row = blockIdx.x * int64_t{blockDim.y} + threadIdx.y;
  if (row >= shape.rows()) return;
  for (int64_t item = threadIdx.x; item < shape.items_per_row(); item += blockDim.x) {
    rotate_item(shape, row, item, x, cos, sin, direction, out);
  }
}

void rotate_cuda(const RotaryShape& shape, const torch::Tensor& x, const torch::Tensor& cos,
                 const torch::Tensor& sin, bool inverse, torch::Tensor& out) {
  const c10::cuda::CUDAGuard guard(x.device());
  const dim3 block(16, 16);
  const int64_t blocks = (shape.rows() + block.y - 1) / block.y;
  TORCH_CHECK_VALUE(blocks <= std::numeric_limits<int>::max(), "x has too many rows");
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, x.scalar_type(), "rotate", [&] {
    using Real = at::opmath_type<scalar_t>;
    rotate_kernel<<<blocks, block, 0, at::cuda::getCurrentCUDAStream()>>>(
        shape, x.data_ptr<scalar_t>(), cos.data_ptr<Real>(), sin.data_ptr<Real>(),
        Real(inverse ? -1 : 1), out.data_ptr<scalar_t>());
    C10_CUDA_KERNEL_LAUNCH_CHECK();
  });
}
