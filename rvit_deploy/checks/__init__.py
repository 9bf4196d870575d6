"""`verify`, `bench` and `doctor`."""
