"""The fast compile path. The rest of the package uses it only through `route`."""
