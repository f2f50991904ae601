"""What a checkpoint holds, and how it reaches the disk."""
