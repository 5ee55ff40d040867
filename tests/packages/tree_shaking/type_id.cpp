#include <ATen/core/Tensor.h>
extern "C" int type_id() {
  using Sizes = std::vector<int64_t>;
  return caffe2::TypeMeta::Id<Sizes>() == caffe2::TypeMeta::Make<Sizes>().id();
}
