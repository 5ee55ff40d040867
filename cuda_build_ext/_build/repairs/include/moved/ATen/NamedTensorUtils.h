// Named tensors are gone from torch. Most sources include this header and use none of its names.
#include <ATen/WrapDimUtilsMulti.h>
#include <ATen/core/DimVector.h>
#include <ATen/core/Tensor.h>
