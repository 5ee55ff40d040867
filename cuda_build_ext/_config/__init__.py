"""Read the settings, the environment and declared extensions."""
