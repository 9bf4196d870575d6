"""Each module is the command of that name."""
