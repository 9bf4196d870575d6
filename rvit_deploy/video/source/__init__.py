"""From a path, a URL or a file object to a stream's packets."""
