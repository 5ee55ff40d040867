#include <ATen/Dispatch.h>
#include <ATen/ops/empty.h>

extern "C" int value() {
  at::Tensor tensor = at::empty({1}, at::kDouble);
  int width = 0;
  AT_DISPATCH_FLOATING_TYPES(tensor.type(), "width", [&] { width = sizeof(scalar_t); });
  return width - 1;
}
