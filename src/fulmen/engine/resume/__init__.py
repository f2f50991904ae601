"""What a checkpoint needs for a run to go on as if it had not stopped."""
