"""The tests that need a GPU. They use unittest, so that they run where pytest is not installed."""
