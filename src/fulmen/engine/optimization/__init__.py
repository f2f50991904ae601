"""The way from losses to optimizer steps. Start with `updater.py`."""
