// In place of cuda_runtime.h, whose math functions and device runtime need the Windows SDK.
#define NULL 0
#define __CUDA_DEVICE_RUNTIME_API_H__
typedef unsigned long long size_t;
#include <cuda_runtime_api.h>
#include <device_launch_parameters.h>
extern "C" __host__ __device__ unsigned __cudaPushCallConfiguration(dim3, dim3, size_t = 0,
                                                                    struct CUstream_st* = 0);
template <class T> cudaError_t cudaMalloc(T** pointer, size_t size);
