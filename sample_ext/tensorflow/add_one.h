#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

constexpr float kStep = 1;

// Returns null, or the text of CUDA's error.
const char* add_one_on_gpu(const float* x, float* y, int64_t count, cudaStream_t stream);
