"""From loss to update. `engine.py` ties the parts together, and `training.py` is one batch's path."""
