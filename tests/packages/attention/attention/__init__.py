import importlib

import torch

from ._built_archs import ARCHS, runs_on


def kernels(capability=None):
    """Return the fastest extension that was built for a GPU, by default the current one."""
    capability = capability or torch.cuda.get_device_capability()
    for name in ("_sm90", "_sm89", "_sm80"):
        if runs_on(name, capability):
            return importlib.import_module(f".{name}", __name__)
    raise RuntimeError(f"no kernel runs on {capability}; this build has {ARCHS}")
