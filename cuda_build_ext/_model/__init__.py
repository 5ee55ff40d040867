"""Plain data. Nothing here reads a file, a process or the environment."""
