"""`cuda-build-ext inspect`: tell what a binary holds and whether it works, without running it."""
