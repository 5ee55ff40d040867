#pragma once
#include <cub/version.cuh>

#if CUB_VERSION >= 300000
#include <cuda/functional>
#include <cuda/std/functional>

namespace cub {
using Sum = ::cuda::std::plus<>;
using Difference = ::cuda::std::minus<>;
using Division = ::cuda::std::divides<>;
using Max = ::cuda::maximum<>;
using Min = ::cuda::minimum<>;
using Equality = ::cuda::std::equal_to<>;
using Inequality = ::cuda::std::not_equal_to<>;
}  // namespace cub
#endif
