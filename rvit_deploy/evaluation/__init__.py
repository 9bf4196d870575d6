"""Reads the files of public data sets, and scores features against them."""
