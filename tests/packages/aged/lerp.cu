#include <math.h>

#include <numbers>  // stands for torch's headers, which need C++20
static_assert(std::numbers::pi > 3);

inline __host__ __device__ float lerp(float a, float b, float t) { return a + b + t; }
__global__ void mix(float* x) { x[0] = lerp(x[0], x[1], x[2]); }

extern "C" int value() { return lerp(1.0f, 2.0f, 4.0f); }
