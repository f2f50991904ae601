"""A loss over the whole batch: its arguments, joining them over micro-batches and ranks, and its gradient."""
