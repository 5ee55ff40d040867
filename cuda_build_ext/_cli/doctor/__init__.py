"""`cuda-build-ext doctor`: check that this machine can build CUDA extensions."""
