"""This package holds the way from losses to optimizer steps. Start with `updater.py`."""
