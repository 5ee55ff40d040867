"""Plain data. Nothing here touches a file, a process or the environment."""
