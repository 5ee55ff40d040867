#include <Python.h>
#include <torch/library.h>

#include <ATen/core/Tensor.h>

void add_one(const at::Tensor& x);
int twice(float* x, int count);

static void add_one_and_double(const at::Tensor& x) {
  add_one(x);
  TORCH_CHECK(twice(x.mutable_data_ptr<float>(), x.numel()) == 0);
}

TORCH_LIBRARY(demo, library) { library.def("add_one_and_double", add_one_and_double); }

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "demo"};
PyMODINIT_FUNC PyInit_demo() { return PyModule_Create(&definition); }
