"""`explain` trains a finished or failed run up to one of its updates again, and examines that."""
