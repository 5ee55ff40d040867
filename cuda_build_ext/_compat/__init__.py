"""The helper functions that setup.py files call."""
