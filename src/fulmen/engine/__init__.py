"""This package holds the training loop and all that it calls. Start with `fit_loop.py`."""
