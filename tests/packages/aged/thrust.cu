#include <thrust/copy.h>

struct Twice : thrust::unary_function<int, int> {
  __host__ __device__ int operator()(int x) const { return 2 * x; }
};

extern "C" int value() {
  std::uint8_t sizes[] = {3, 9, 1};
  thrust::sort(thrust::seq, sizes, sizes + 3);
  return thrust::identity<int>()(sizes[0]) + Twice()(sizes[1]);
}
