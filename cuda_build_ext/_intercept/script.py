"""What a proxy runs: `python -I -S script.py DIRECTORIES COMPILER ARGUMENT...`.

Python's options keep the caller's environment from choosing other modules. DIRECTORIES lists where
this package, its dependencies and torch are.
"""

import os
import sys

if __name__ == "__main__":
    sys.path += sys.argv[1].split(os.pathsep)
    from cuda_build_ext._intercept.main import intercept

    sys.exit(intercept(sys.argv[2:]))
