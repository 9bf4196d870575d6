"""From weights to a bundle. Its modules need the `export` extra."""
