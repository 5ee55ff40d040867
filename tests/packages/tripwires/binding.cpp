// Everything here depends on a part of torch's headers that the source never names.
#include <torch/extension.h>

#include <sstream>

using namespace torch::indexing;
namespace F = torch::nn::functional;

torch::Tensor doubled(torch::Tensor x);

struct Square : torch::autograd::Function<Square> {
  static torch::Tensor forward(torch::autograd::AutogradContext* context, torch::Tensor x) {
    context->save_for_backward({x});
    context->saved_data["factor"] = 2;
    return x * x;
  }
  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 torch::autograd::variable_list grads) {
    return {grads[0] * context->get_saved_variables()[0] * context->saved_data["factor"].toInt()};
  }
};

TORCH_LIBRARY(tripwires, m) {
  m.def("shifted(Tensor x, int[] by) -> Tensor",
        [](const at::Tensor& x, at::IntArrayRef by) { return x + by[0]; });
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("doubled", &doubled);
  m.def("square", [](torch::Tensor x) { return Square::apply(x); });
  m.def("sizes", [](torch::Tensor x) { return x.sizes().vec(); });
  m.def("device", [](torch::Tensor x) { return x.device(); });
  m.def("dtype", [](torch::Tensor x) { return x.scalar_type(); });
  m.def("item", [](torch::Tensor x) { return x.item(); });
  m.def("or_ones", [](std::optional<torch::Tensor> x) { return x.value_or(torch::ones({2})); });
  m.def("named", [](std::map<std::string, torch::Tensor> all) { return all; });
  m.def("complex", [](c10::complex<double> z) { return z * z; });
  m.def("producer", [](torch::Tensor x) { return x.grad_fn()->name(); });
  m.def("odd_rows", [](torch::Tensor x) { return x.index({Slice(1, None, 2)}); });
  m.def("relu", [](torch::Tensor x) { return F::relu(x); });
  m.def("found_by_argument", [](torch::Tensor x) { return abs(x) + var(x, 0); });
  m.def("leaf", [] { return torch::zeros({1}, torch::requires_grad()); });
  m.def("printed", [](torch::Tensor x) {
    std::ostringstream text;
    text << x.sizes() << x.dtype() << x.device() << x.layout() << c10::Half(1.5f);
    return text.str();
  });
  m.def("index_error", [] { TORCH_CHECK_INDEX(false, "at ", std::vector<int64_t>{1, 2}); });
  m.def("warn", torch::wrap_pybind_function([] { TORCH_WARN("take care"); }));
}
