// From here on atomicAdd has another name, so the project's own for double clashes with nothing.
// A call that fits none of the later overloads as well goes through this one to CUDA's.
#pragma once

template <class T, class Value>
__device__ inline auto projects_atomicAdd(T* address, Value value)
    -> decltype(atomicAdd(address, value)) {
  return atomicAdd(address, value);
}
#define atomicAdd projects_atomicAdd
