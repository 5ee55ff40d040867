#pragma once
#include <thrust/version.h>

#if THRUST_VERSION >= 300000
#include "execution_space.h"

namespace thrust {
template <class Argument, class Result>
struct unary_function {
  using argument_type = Argument;
  using result_type = Result;
};

template <class First, class Second, class Result>
struct binary_function {
  using first_argument_type = First;
  using second_argument_type = Second;
  using result_type = Result;
};

// It returns a copy, as a reference to a converted argument would dangle.
template <class T = void>
struct identity : unary_function<T, T> {
  CUDA_BUILD_EXT_HOST_DEVICE constexpr T operator()(const T& value) const { return value; }
};

template <>
struct identity<void> {
  template <class T>
  CUDA_BUILD_EXT_HOST_DEVICE constexpr T&& operator()(T&& value) const {
    return static_cast<T&&>(value);
  }
};
}  // namespace thrust
#endif
