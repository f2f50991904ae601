"""From config to optimizers and schedulers. Nothing here knows a Trainer."""

from fulmen.optim.lars import LARS
from fulmen.optim.optimizers import create_optimizer
from fulmen.optim.schedulers import create_scheduler
from fulmen.optim.warmup import WarmupStableDecay

__all__ = ["LARS", "WarmupStableDecay", "create_optimizer", "create_scheduler"]
