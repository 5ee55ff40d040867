"""Compile at run time: `build`, `load` and their variants, and their cache.

`api` turns a call into a `JitRequest`, `finding` takes that to a `BuildResult`, and `loading` loads
the result. Only if the cache misses does `build` run the pipeline, alone or in a `batch`.

A warm load, which finds its library in the cache, has 50 ms. So the modules that it runs import the
rest of the package only inside the functions that need it.
"""
