template <int N> __global__ void scale(float* x) { x[threadIdx.x] = sinf(x[threadIdx.x]) * N; }
template <int N> __global__ void broken(float* x) { static_assert(N != 13, "13 is unlucky"); }
static __global__ void local(float* x) { *x = 1; }
__global__ void empty() {}
const char* text = "__attribute__((global)) void in_a_string() { return; }";

extern "C" {
void scale2() { scale<2><<<1, 1>>>(nullptr); }
void scale3() { scale<3><<<1, 1>>>(nullptr); }
void query5() { cudaFuncAttributes attributes; cudaFuncGetAttributes(&attributes, scale<5>); }
void local_fwd() { local<<<1, 1>>>(nullptr); }
void launch_empty() { empty<<<1, 1>>>(); }
void print_text() { __builtin_printf("%s\n", text); }
void second_gpu() { cudaSetDevice(1); }
void launch_broken() { broken<13><<<1, 1>>>(nullptr); }
}
