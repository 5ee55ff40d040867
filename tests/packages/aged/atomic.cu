__device__ double atomicAdd(double* total, double x) { return *total += x; }

__global__ void sum(double* a, float* b, int* c) {
  atomicAdd(a, 1.0);
  atomicAdd(b, 1);
  atomicAdd(c, 1);
}

extern "C" int value() { return 7; }
void wait() { cudaThreadSynchronize(); }
