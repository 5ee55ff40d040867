from . import _C  # noqa: F401 (importing it registers the operator)
