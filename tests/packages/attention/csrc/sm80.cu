#include "module.h"

// A warp reduces in one instruction from 8.0 on.
__global__ void kernel(float* x) { x[threadIdx.x] = __reduce_add_sync(~0u, int(x[threadIdx.x])); }
