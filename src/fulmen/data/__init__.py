"""Loaders that can go on from any batch."""
