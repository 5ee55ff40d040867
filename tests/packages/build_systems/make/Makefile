CUDA_HOME ?= /usr/local/cuda
INCLUDES = -I$(TORCH)/include -I$(PYTHON_INCLUDE) -I$(CUDA_HOME)/include
ARCHS = -gencode arch=compute_70,code=sm_70 -gencode arch=compute_80,code=sm_80

$(LIBRARY): module.o add.o scale.o
	nvcc $(ARCHS) -shared $^ -o $@ -cudart shared -L$(TORCH)/lib -lc10 -lc10_cuda -ltorch_cpu \
	  -Xlinker -rpath=$(CUDA_HOME)/lib64

%.o: %.cu
	$(CUDA_HOME)/bin/nvcc $(ARCHS) -std=c++17 -Xcompiler -fPIC $(INCLUDES) -c $< -o $@

%.o: %.cpp
	$(CXX) -std=c++17 -fPIC $(INCLUDES) -c $< -o $@
