#include <cub/block/block_reduce.cuh>

__global__ void share(float* x) {
  using Reduce = cub::BlockReduce<float, 64>;
  __shared__ Reduce::TempStorage storage;
  float top = Reduce(storage).Reduce(x[threadIdx.x], cub::Max());
  cub::CTA_SYNC();
  float total = Reduce(storage).Reduce(x[threadIdx.x], cub::Sum());
  if (cub::LaneId() == 0 && cub::WARP_ANY(total > 0, 1)) x[0] = top / total;
}

struct Half {
  __host__ __device__ float operator()(int x) const { return x / 2.0f; }
};

extern "C" int value() {
  cub::CountingInputIterator<int> from(4);
  cub::TransformInputIterator<int, Half, cub::CountingInputIterator<int>> halves(from, Half());
  bool is_lowest = cub::FpLimits<float>::Lowest() < -1e38f;
  return cub::Min()(halves[1], 9) * 2 + CUB_QUOTIENT_CEILING(3, 2) + is_lowest;
}
