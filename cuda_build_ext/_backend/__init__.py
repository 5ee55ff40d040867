"""The PEP 517 and PEP 660 backend, over setuptools."""
