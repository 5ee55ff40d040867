__global__ void kernel(int* out) { *out = 1; }

extern "C" int value() { return cudaThreadSynchronize ? VALUE : 0; }
