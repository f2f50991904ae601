"""This package finds out how many items a loss is the mean of, and whether it may be split at all."""
