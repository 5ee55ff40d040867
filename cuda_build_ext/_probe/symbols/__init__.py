"""Find the symbols that would stop a binary from loading, and say why each is undefined."""
