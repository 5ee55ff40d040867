// Load with: cuda_build_ext.tensorflow.get_plugin(["add_one.cc", "add_one.cu"]).add_one(x)
#define EIGEN_USE_GPU

#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"

#include "add_one.h"

namespace tf = tensorflow;

REGISTER_OP("AddOne").Input("x: float").Output("y: float").SetShapeFn(
    tf::shape_inference::UnchangedShape);

template <bool kOnGpu>
class AddOneOp : public tf::OpKernel {
 public:
  using OpKernel::OpKernel;

  void Compute(tf::OpKernelContext* context) override {
    const tf::Tensor& input = context->input(0);
    tf::Tensor* output = nullptr;
    OP_REQUIRES_OK(context, context->allocate_output(0, input.shape(), &output));
    const float* x = input.flat<float>().data();
    float* y = output->flat<float>().data();
    if constexpr (kOnGpu) {
      const char* error = add_one_on_gpu(x, y, input.NumElements(), context->eigen_gpu_device().stream());
      OP_REQUIRES(context, error == nullptr, absl::InternalError(error));
    } else {
      for (int64_t i = 0; i < input.NumElements(); ++i) y[i] = x[i] + kStep;
    }
  }
};

REGISTER_KERNEL_BUILDER(Name("AddOne").Device(tf::DEVICE_CPU), AddOneOp<false>);
REGISTER_KERNEL_BUILDER(Name("AddOne").Device(tf::DEVICE_GPU), AddOneOp<true>);
