"""The ViT, its P-encoders and its weight loaders. Everything here needs torch."""
