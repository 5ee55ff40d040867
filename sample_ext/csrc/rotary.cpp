#include <torch/extension.h>

#include <ATen/OpMathType.h>

#include "rotary.h"

static void rotate_cpu(const RotaryShape& shape, const torch::Tensor& x, const torch::Tensor& cos,
                       const torch::Tensor& sin, bool inverse, torch::Tensor& out) {
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, x.scalar_type(), "rotate", [&] {
    using Real = at::opmath_type<scalar_t>;
    const scalar_t* from = x.data_ptr<scalar_t>();
    const Real* cosines = cos.data_ptr<Real>();
    const Real* sines = sin.data_ptr<Real>();
    scalar_t* to = out.data_ptr<scalar_t>();
    for (int64_t row = 0; row < shape.rows(); ++row) {
      for (int64_t item = 0; item < shape.items_per_row(); ++item) {
        rotate_item(shape, row, item, from, cosines, sines, Real(inverse ? -1 : 1), to);
      }
    }
  });
}

torch::Tensor rotate(const torch::Tensor& x, const torch::Tensor& cos, const torch::Tensor& sin,
                     bool interleaved, bool inverse) {
  TORCH_CHECK_VALUE(x.dim() == 4, "x must be [batch, length, heads, dim], not ", x.sizes());
  TORCH_CHECK_VALUE(cos.dim() == 2 && cos.sizes() == sin.sizes(),
                    "cos and sin must both be [length, pairs], not ", cos.sizes(), " and ",
                    sin.sizes());
  TORCH_CHECK_VALUE(cos.size(0) >= x.size(1), "cos has ", cos.size(0), " positions, and x has ",
                    x.size(1));
  TORCH_CHECK_VALUE(2 * cos.size(1) <= x.size(3), "cos has ", cos.size(1),
                    " pairs, too many for a dim of ", x.size(3));
  TORCH_CHECK_TYPE(x.is_floating_point() && cos.is_floating_point() && sin.is_floating_point(),
                   "x, cos and sin must be floating point");
  TORCH_CHECK(x.device() == cos.device() && x.device() == sin.device(),
              "x, cos and sin must be on one device");
  TORCH_CHECK(x.is_cpu() || x.is_cuda(), "x must be on the CPU or a CUDA device");

  const RotaryShape shape{x.size(0), x.size(1), x.size(2), x.size(3), cos.size(1),
                          {x.stride(0), x.stride(1), x.stride(2), x.stride(3)}, interleaved};
  const auto real = at::toOpMathType(x.scalar_type());
  auto out = torch::empty(x.sizes(), x.options());
  if (out.numel() > 0) {
    const auto run = x.is_cuda() ? rotate_cuda : rotate_cpu;
    run(shape, x, cos.to(real).contiguous(), sin.to(real).contiguous(), inverse, out);
  }
  return out;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("rotate", &rotate, "Apply a rotary position embedding, or its transpose.", py::arg("x"),
        py::arg("cos"), py::arg("sin"), py::arg("interleaved"), py::arg("inverse"));
}
