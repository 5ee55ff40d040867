"""The ways in: setuptools, the helper functions and the command line."""
