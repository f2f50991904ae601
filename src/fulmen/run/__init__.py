"""This package ties a Trainer to one folder, so that a run survives a kill.

Start with `fit.py`, and then `folder.py`.
"""
