"""The content-addressed cache. docs/cache.md describes its keys and format."""
