"""A library's catalog and its index."""
