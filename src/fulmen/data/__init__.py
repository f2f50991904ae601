"""This package has the loaders, which can go on from any batch. `loader.py` is the file to read first."""
