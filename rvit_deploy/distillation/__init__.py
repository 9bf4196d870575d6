"""Trains a residual tokenizer on a frozen backbone. All but `recipe` and `report` needs torch."""
