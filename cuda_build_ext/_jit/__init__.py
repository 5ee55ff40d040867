"""Compile at run time. docs/jit.md describes it."""
