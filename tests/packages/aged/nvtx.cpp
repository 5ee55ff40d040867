#include <nvToolsExt.h>

extern "C" int value() {
  nvtxRangePushA("step");
  nvtxRangePop();
  return 7;
}
