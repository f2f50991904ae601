"""This package holds small tools that know nothing of the rest of fulmen."""
