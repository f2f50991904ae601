"""This package finds the sample and the layer behind an update that went wrong, by running it again with hooks."""
