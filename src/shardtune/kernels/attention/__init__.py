"""Causal attention within each sequence of a pack."""
