"""Loads a module with torch's JIT loader, and then imports it by name, as StyleGAN2 does."""

import importlib

from torch.utils.cpp_extension import load

load("_C", ["a.cu"], extra_cuda_cflags=["-arch=sm_75", "-std=c++17"])
module = importlib.import_module("_C")
print(module.value, module.__file__)
