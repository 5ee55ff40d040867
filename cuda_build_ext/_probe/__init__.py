"""Read facts about this machine from files and child processes."""
