"""Whole libraries of videos: encoding them with resumption, here or on Ray, and searching their features."""
