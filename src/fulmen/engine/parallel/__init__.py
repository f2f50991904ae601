"""This package decides how gradients and checkpoints cross ranks."""
