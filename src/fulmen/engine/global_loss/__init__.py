"""This package joins a `GlobalLoss`'s arguments over micro-batches and ranks, and computes its gradient."""
