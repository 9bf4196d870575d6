"""Times the model and the live path. Its modules need torch only where they say so."""
