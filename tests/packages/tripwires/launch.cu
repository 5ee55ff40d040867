#include <torch/extension.h>

#include <ATen/cuda/Atomic.cuh>

// Instantiated only from inside torch's dispatch macro, on torch's own number types.
template <class T>
__global__ void double_kernel(torch::PackedTensorAccessor32<T, 1> x, T* total) {
  x[threadIdx.x] = x[threadIdx.x] * T(2) + T(std::numeric_limits<T>::lowest() > T(0));
  gpuAtomicAdd(total, x[threadIdx.x]);
}

torch::Tensor doubled(torch::Tensor x) {
  if (!x.is_cuda()) return 2 * x;
  auto total = torch::zeros({1}, x.options());
  x = x.clone();
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, x.scalar_type(), "doubled", [&] {
    double_kernel<<<1, x.numel()>>>(x.packed_accessor32<scalar_t, 1>(), total.data_ptr<scalar_t>());
  });
  return x;
}
