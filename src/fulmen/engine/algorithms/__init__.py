"""Phases, closures and losses over the whole batch: all that runs a window more than once."""
