#include "module.h"

#include <cudnn.h>
#include <nccl.h>

// The softmax of four equal numbers, summed over one rank: 0.25.
static float run() {
  float *x = filled(4, 7), *y = filled(4, 0), *sum = filled(4, 0);
  const float one = 1, zero = 0;
  cudnnHandle_t handle;
  cudnnTensorDescriptor_t shape;
  if (cudnnCreate(&handle) || cudnnCreateTensorDescriptor(&shape)) return -1;
  cudnnSetTensor4dDescriptor(shape, CUDNN_TENSOR_NCHW, CUDNN_DATA_FLOAT, 1, 4, 1, 1);
  if (cudnnSoftmaxForward(handle, CUDNN_SOFTMAX_ACCURATE, CUDNN_SOFTMAX_MODE_CHANNEL, &one, shape,
                          x, &zero, shape, y)) return -2;
  ncclComm_t ranks;
  const int device = 0;
  if (ncclCommInitAll(&ranks, 1, &device)) return -3;
  if (ncclAllReduce(y, sum, 4, ncclFloat, ncclSum, ranks, nullptr)) return -4;
  cudaDeviceSynchronize();
  ncclCommDestroy(ranks);
  return sum[0];
}

PyMODINIT_FUNC PyInit_libraries() {
  PyObject* module = PyModule_Create(&definition);
  int nccl = 0;
  ncclGetVersion(&nccl);
  PyModule_AddIntConstant(module, "nccl", nccl);
  PyModule_AddIntConstant(module, "cudnn", cudnnGetVersion());
  return module;
}
