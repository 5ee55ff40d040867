#ifdef __CUDA_NO_HALF_OPERATORS__
#error the project removed this flag
#endif
__global__ void kernel(int* out) { *out = 1; }
extern "C" int value() { return FROM_SUBCLASS; }
