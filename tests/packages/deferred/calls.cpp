// Uses what the CUDA sources define, from a source that nvcc doesn't compile.
#include <cuda_runtime.h>

#include <cstdio>
#include <stdexcept>

#include <unistd.h>

extern "C" const void* counter_address();

extern "C" void wait_for_a_signal() { pause(); }

extern "C" void set_counter() {
  int zero = 0;
  cudaMemcpyToSymbol(counter_address(), &zero, sizeof zero);
}

// Returns 1 if the function throws, as pybind11 would turn that into a Python exception.
extern "C" int call_and_catch(void (*function)()) {
  try {
    function();
    return 0;
  } catch (const std::runtime_error& error) {
    std::printf("caught: %s\n", error.what());
    std::fflush(stdout);
    return 1;
  }
}
