"""Turns a query's words into token ids or a label's vector, without torch."""
