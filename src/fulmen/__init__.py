"""Write one forward function; get a Lightning run that is exact, fast and hard to kill."""

from fulmen import optim
from fulmen.module import Module

__version__ = "0.1.0"
__all__ = ["Module", "optim"]
