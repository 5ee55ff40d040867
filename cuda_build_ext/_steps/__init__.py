"""Run compilers and linkers as steps, in parallel."""
