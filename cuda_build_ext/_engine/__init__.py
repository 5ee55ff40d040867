"""Run a build plan: look results up in the cache, and compile and link the rest."""
