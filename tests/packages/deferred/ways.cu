// Each way to launch or query a kernel, for a real GPU. Every function returns 0 if all is right.
// Each uses its own instance of `store`, so that each is that kernel's first use.
#include <dlfcn.h>

#include <cstdio>
#include <cstring>
#include <cub/device/device_reduce.cuh>

#define REQUIRE(condition) \
  if (!(condition)) return std::printf("line %d: %s\n", __LINE__, cudaGetErrorName(cudaGetLastError())), 1
#define CALL(call) REQUIRE((call) == cudaSuccess)

template <int N> __global__ void store(int* out) {
  __shared__ int shared[N];
  shared[threadIdx.x] = N;
  __syncthreads();
  *out = shared[0];
}
__device__ int counter = 40;
__constant__ int step;
__global__ void count() { counter += step; }
__global__ void read_counter(int* out) { *out = counter; }
template <class F> __global__ void apply(F function, int* out) { *out = function(); }

static int* out;
static void* arguments[] = {&out};

static int result() {
  int value = -1;
  if (cudaDeviceSynchronize() == cudaSuccess) cudaMemcpy(&value, out, sizeof value, cudaMemcpyDeviceToHost);
  return value;
}

extern "C" {
int start() { return cudaMalloc(&out, 4096); }

int chevrons() { store<1><<<1, 1>>>(out); REQUIRE(result() == 1); return 0; }
int launch_kernel() { CALL(cudaLaunchKernel((void*)store<2>, 1, 1, arguments)); REQUIRE(result() == 2); return 0; }
int cooperative() { CALL(cudaLaunchCooperativeKernel((void*)store<3>, 1, 1, arguments)); REQUIRE(result() == 3); return 0; }

int launch_with_config() {
  cudaLaunchConfig_t config = {1, 1};
  CALL(cudaLaunchKernelEx(&config, store<4>, out));
  REQUIRE(result() == 4);
  return 0;
}

int attributes() {
  cudaFuncAttributes found;
  CALL(cudaFuncGetAttributes(&found, store<5>));
  REQUIRE(found.sharedSizeBytes == 5 * sizeof(int));  // a placeholder has none
  CALL(cudaFuncSetAttribute(store<6>, cudaFuncAttributeMaxDynamicSharedMemorySize, 60000));
  CALL(cudaFuncSetCacheConfig(store<6>, cudaFuncCachePreferShared));
  store<6><<<1, 1, 60000>>>(out);
  REQUIRE(result() == 6);
  return 0;
}

int names_and_handles() {
  const char* name;
  CALL(cudaFuncGetName(&name, store<7>));
  REQUIRE(std::strcmp(name, "_Z5storeILi7EEvPi") == 0);
  size_t offset, size;
  CALL(cudaFuncGetParamInfo((void*)store<7>, 0, &offset, &size));
  REQUIRE(size == sizeof out);
  cudaKernel_t handle;
  CALL(cudaGetKernel(&handle, store<8>));
  CALL(cudaLaunchKernel((void*)handle, 1, 1, arguments));
  REQUIRE(result() == 8);
  cudaFunction_t function;
  CALL(cudaGetFuncBySymbol(&function, (void*)store<9>));
  using Launch = int(cudaFunction_t, int, int, int, int, int, int, int, void*, void**, void**);
  auto launch = (Launch*)dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuLaunchKernel");
  REQUIRE(launch(function, 1, 1, 1, 1, 1, 1, 0, nullptr, arguments, nullptr) == 0 && result() == 9);
  return 0;
}

int occupancy() {
  // With 40 kB of shared memory each, fewer than 8 blocks fit. Of a placeholder, 16 or more would.
  int blocks, grid, threads, clusters;
  CALL(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, store<10000>, 32, 0));
  REQUIRE(0 < blocks && blocks < 8);
  CALL(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, (void*)store<10000>, 32, 0));
  REQUIRE(0 < blocks && blocks < 8);
  CALL(cudaOccupancyMaxPotentialBlockSize(&grid, &threads, store<10000>));
  size_t with_none, with_some;
  CALL(cudaOccupancyAvailableDynamicSMemPerBlock(&with_none, store<1>, 1, 32));
  CALL(cudaOccupancyAvailableDynamicSMemPerBlock(&with_some, store<10000>, 1, 32));
  REQUIRE(with_some < with_none);
  cudaDeviceProp properties;
  CALL(cudaGetDeviceProperties(&properties, 0));
  if (properties.clusterLaunch) {
    cudaLaunchAttribute cluster = {cudaLaunchAttributeClusterDimension};
    cluster.val.clusterDim = {1, 1, 1};
    cudaLaunchConfig_t config = {1, 32, 0, nullptr, &cluster, 1};
    CALL(cudaOccupancyMaxActiveClusters(&clusters, store<10000>, &config));
    REQUIRE(clusters < 8 * properties.multiProcessorCount);
    CALL(cudaOccupancyMaxPotentialClusterSize(&clusters, store<10000>, &config));
  }
  return 0;
}

int graph_nodes() {
  cudaGraph_t graph;
  cudaGraphNode_t node;
  cudaGraphExec_t ready;
  cudaKernelNodeParams parameters = {(void*)store<11>, 1, 1, 0, arguments};
  CALL(cudaGraphCreate(&graph, 0));
  CALL(cudaGraphAddKernelNode(&node, graph, nullptr, 0, &parameters));
  parameters.func = (void*)store<12>;
  CALL(cudaGraphKernelNodeSetParams(node, &parameters));
  CALL(cudaGraphInstantiate(&ready, graph));
  CALL(cudaGraphLaunch(ready, nullptr));
  REQUIRE(result() == 12);
  parameters.func = (void*)store<13>;
  CALL(cudaGraphExecKernelNodeSetParams(ready, node, &parameters));
  CALL(cudaGraphLaunch(ready, nullptr));
  REQUIRE(result() == 13);
  return 0;
}

int capture_and_streams() {
  cudaStream_t captured, other;
  cudaGraph_t graph;
  cudaGraphExec_t ready;
  CALL(cudaStreamCreateWithFlags(&captured, cudaStreamNonBlocking));
  CALL(cudaStreamCreateWithFlags(&other, cudaStreamNonBlocking));
  CALL(cudaStreamBeginCapture(captured, cudaStreamCaptureModeGlobal));
  store<14><<<1, 1, 0, captured>>>(out);
  CALL(cudaStreamEndCapture(captured, &graph));
  CALL(cudaGraphInstantiate(&ready, graph));
  CALL(cudaGraphLaunch(ready, other));
  REQUIRE(result() == 14);
  return 0;
}

int lambda_and_cub() {
  int captured = 15;
  apply<<<1, 1>>>([=] __device__() { return captured; }, out + 1);
  size_t size = 2048;
  CALL(cub::DeviceReduce::Sum(out + 256, size, out + 1, out, 1));
  REQUIRE(result() == 15);
  return 0;
}

int variables() {
  int value = 2;
  CALL(cudaMemcpyToSymbol(step, &value, sizeof value));
  count<<<1, 1>>>();
  read_counter<<<1, 1>>>(out);
  REQUIRE(result() == 42);
  value = 3;
  CALL(cudaMemcpyToSymbolAsync(step, &value, sizeof value));
  count<<<1, 1>>>();
  CALL(cudaMemcpyFromSymbol(&value, counter, sizeof value));
  REQUIRE(value == 45);
  void* address;
  size_t size;
  CALL(cudaGetSymbolSize(&size, counter));
  CALL(cudaGetSymbolAddress(&address, counter));
  CALL(cudaMemset(address, 0, size));
  CALL(cudaMemcpyFromSymbolAsync(out, counter, size, 0, cudaMemcpyDeviceToDevice));
  REQUIRE(result() == 0);
  return 0;
}

// The library's calls can't intercept this one, so the placeholder runs and must fail.
int not_intercepted() {
  Dl_info runtime;
  dladdr((void*)cudaGetLastError, &runtime);
  using Launch = cudaError_t(const void*, dim3, dim3, void**, size_t, cudaStream_t);
  auto launch = (Launch*)dlsym(dlopen(runtime.dli_fname, RTLD_NOW), "cudaLaunchKernel");
  CALL(launch((void*)store<16>, 1, 1, arguments, 0, nullptr));
  REQUIRE(cudaDeviceSynchronize() != cudaSuccess);
  return 0;
}
}
