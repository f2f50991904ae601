"""This package holds what several callbacks are built from."""
