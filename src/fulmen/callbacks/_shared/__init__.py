"""What several callbacks are built from."""
