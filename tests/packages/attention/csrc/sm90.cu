#include "module.h"

// Only 9.0a has the instructions of a warpgroup, which is four warps.
__global__ void kernel(float* x) {
  if (blockDim.x == 128) asm volatile("wgmma.fence.sync.aligned;");
  x[threadIdx.x] += 90;
}
