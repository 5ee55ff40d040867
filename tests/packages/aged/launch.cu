template <class T>
__global__ void fill(T* x);

void launch(float* x) { fill<float><<<1, 1>>>(x); }
extern "C" int value() { return 7; }
