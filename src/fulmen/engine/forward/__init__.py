"""This package runs the forward function on a batch, and reads what it returns."""
