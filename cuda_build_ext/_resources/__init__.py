"""Files that are copied into other projects."""
