// An early copy of NVTX's C++ wrapper had no namespace for its version.
namespace nvtx3 {
struct domain {
  int number = 7;
};
}  // namespace nvtx3

#include <cub/device/device_for.cuh>

extern "C" int value() { return nvtx3::domain().number; }
