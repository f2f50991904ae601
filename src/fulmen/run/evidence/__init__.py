"""Tells whether a call would have made the run in a folder, by what its code does and not by how that is written."""
