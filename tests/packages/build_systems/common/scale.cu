// This source has none of torch's headers.
__global__ void twice_kernel(float* x) { x[threadIdx.x] *= 2; }

int twice(float* x, int count) {
  twice_kernel<<<1, count>>>(x);
  return cudaGetLastError();
}
