"""`cuda-build-ext run`: stand in for `torch.utils.cpp_extension` in a command and its children."""
