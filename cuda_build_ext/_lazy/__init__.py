"""Compile each kernel when it is first used. docs/internals/lazy.md describes it.

The build compiles a CUDA source's host code as usual, but each kernel only as a placeholder that
traps. The library carries the source's preprocessed device code, from which a real kernel is made
when the program first launches or queries it:

    strategy     lays out the fast path's steps, with `guard` applied to each pass's text
    deferral     judges from the compilers' output whether a source can be deferred
    link         puts the `bundle` of preprocessed text and `runtime.c` into the library
    runtime.c    intercepts CUDA's calls, and starts `first_use` for a kernel that isn't ready
    first_use    finds the kernel in the `kernel_store`, or has `compiler` make it
    warm         compiles kernels ahead of their use

The bundle holds a copy of this package, so first use works where the package isn't installed.
Whatever it runs can import only that copy and the standard library.
"""
