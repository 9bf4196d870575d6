"""Measures, on a user's own videos, what their settings lose against the full ViT."""
