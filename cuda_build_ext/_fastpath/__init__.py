"""The fast compile path. docs/fast-path.md describes it."""
