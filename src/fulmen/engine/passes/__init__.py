"""`global_batch_size`: an update in passes that do not depend on the ranks."""
