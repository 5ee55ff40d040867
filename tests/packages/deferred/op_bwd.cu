__device__ int counter;

template <int N> __global__ void gradient(float* x) { *x /= N; }
static __global__ void local(float* x) { *x = 2; }
__global__ void count() { atomicAdd(&counter, 1); }
__global__ void read_count(int* out) { *out = counter; }

extern "C" {
void gradient2() { gradient<2><<<1, 1>>>(nullptr); }
void gradient3() { gradient<3><<<1, 1>>>(nullptr); }
void local_bwd() { local<<<1, 1>>>(nullptr); }
void launch_count() { count<<<1, 1>>>(); }
void launch_read_count() { read_count<<<1, 1>>>(nullptr); }
const void* counter_address() { return &counter; }
}
