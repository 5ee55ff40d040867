"""Take over single compiler calls from another build system: CMake, make, Meson or torch's builder.

This is the way in for `cuda-build-ext compile -- nvcc ARGS`. Don't confuse it with the `launcher`
setting, which is a way out: there, we run our own compilers through ccache or sccache.

    proxies.py      puts scripts named `nvcc`, `c++` and so on where build systems find them
    main.py         decides what happens to one call, which `call.py` has parsed
    compile.py      makes the object and the depfile: from `call_cache.py`, or else by `planning.py`

A call that we don't understand goes to the real compiler. Every call starts a Python, so only
`planning.py`, `architectures.py` and `proxies.py` may import the pipeline, which takes 0.2 s.
"""
