"""The HTTP service behind `rvit-deploy serve`. Only `access` and `limits` import without the serve extra."""
