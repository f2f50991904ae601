"""This package holds all that differs between a `fulmen.Module` and any other LightningModule.

The loop is the same for both.
"""
