#pragma once
#include <cub/version.cuh>

#if CUB_VERSION >= 300000
#include <thrust/iterator/constant_iterator.h>
#include <thrust/iterator/counting_iterator.h>
#include <thrust/iterator/discard_iterator.h>
#include <thrust/iterator/transform_iterator.h>

#include <cstddef>

namespace cub {
template <class Value, class Offset = std::ptrdiff_t>
using CountingInputIterator =
    thrust::counting_iterator<Value, thrust::use_default, thrust::use_default, Offset>;

template <class Value, class Offset = std::ptrdiff_t>
using ConstantInputIterator = thrust::constant_iterator<Value>;

// It gave its results by value, converted to Value.
template <class Value, class Function, class Iterator, class Offset = std::ptrdiff_t>
using TransformInputIterator = thrust::transform_iterator<Function, Iterator, Value, Value>;

template <class Offset = std::ptrdiff_t>
using DiscardOutputIterator = thrust::discard_iterator<>;
}  // namespace cub
#endif
