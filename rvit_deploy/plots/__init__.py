"""Figures. Its modules need the `plot` extra, apart from `figure`."""
