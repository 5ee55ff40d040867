"""`python -m cuda_build_ext`, which is the same as the `cuda-build-ext` command."""

import sys

from ._cli import main

if __name__ == "__main__":
    sys.exit(main())
