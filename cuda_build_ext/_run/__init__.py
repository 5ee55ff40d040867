"""`cuda-build-ext run`: replace torch's extension builder in a command and its children."""
