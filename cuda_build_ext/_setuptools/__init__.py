"""The `build_ext` command and the Extension constructors."""
