"""Run a plan: the cache, the step graph and the fast compile path."""
