"""Cuts clips and thumbnails for people to look at."""
