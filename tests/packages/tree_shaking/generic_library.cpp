#include <ATen/core/Tensor.h>
#include <generic.h>
extern "C" int generic_library() { return can_be_pinned<at::Tensor>(0); }
