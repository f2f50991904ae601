"""From losses to optimizer steps. Start with `loop.py`."""
