"""Watches cameras and files for queries, and delivers the events."""
