#include "module.h"

// Converting to FP8 takes one instruction from 8.9 on. The result is the bits of the FP8 value.
__global__ void kernel(float* x) {
  unsigned short pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(0.0f), "f"(x[threadIdx.x]));
  x[threadIdx.x] = pair;
}
