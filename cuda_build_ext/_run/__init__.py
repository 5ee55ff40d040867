"""Build projects that were written for torch's builder, without editing them.

`command.py` starts a command with the import hook of `site/` on its `PYTHONPATH`. In the command's
processes, that hook loads `shims.py`, `setup_script.py` and `pip_resolver.py` as they are needed.

`install.py` runs pip or uv that way, and checks the result. Each build of theirs starts in
`backend_hooks.py`, which provides its requirements, logs its output, and spares it the import of
torch.
"""
