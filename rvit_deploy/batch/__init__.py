"""Runs over many videos: finding them, resuming, Ray, and segments."""
