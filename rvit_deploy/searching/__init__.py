"""Searches videos, feature files or a library, and exports the hits."""
