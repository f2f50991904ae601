"""Running the forward function on a batch, and reading what it returns."""
