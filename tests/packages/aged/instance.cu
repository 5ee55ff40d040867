template <class T>
__global__ void fill(T* x) {
  x[0] = 1;
}
template __global__ void fill<float>(float*);
