"""The HTTP service behind `rvit-deploy serve`. Only `limits` imports without the serve extra."""
