"""Print messages to the user."""
