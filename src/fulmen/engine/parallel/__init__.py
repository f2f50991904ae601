"""How gradients and checkpoints cross ranks."""
