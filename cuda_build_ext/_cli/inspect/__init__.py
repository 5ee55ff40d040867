"""`cuda-build-ext inspect`: what a binary holds, and whether it works here. None of it is run."""
