"""This package tells whether a call would have made the run in a folder, by what its code does."""
