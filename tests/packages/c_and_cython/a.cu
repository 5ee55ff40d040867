__global__ void kernel(int* out) { *out = 1; }
extern "C" int value() { return 1; }
