"""Runs that survive: a Trainer wired to one folder, and `fit` around it."""
