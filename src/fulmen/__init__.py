"""Write one forward function; get a Lightning run that is exact, fast and hard to kill."""

from fulmen import callbacks, optim
from fulmen._support.batch_types import register_batch_type
from fulmen.checking.check import check
from fulmen.checkpoint.writer import CheckpointWriter
from fulmen.continual.updater import ModelUpdater
from fulmen.data.datamodule import DataModule
from fulmen.data.mixture import Mixture
from fulmen.data.shards import Shards
from fulmen.data.token_batches import TokenBatches
from fulmen.engine.forward.global_loss import GlobalLoss
from fulmen.module import Module
from fulmen.run.ending import Result
from fulmen.run.fit import fit
from fulmen.run.trainer import create_trainer
from fulmen.run.tuning import find_batch_size, find_num_workers

__version__ = "0.1.0"
__all__ = [
    "CheckpointWriter",
    "DataModule",
    "GlobalLoss",
    "Mixture",
    "ModelUpdater",
    "Module",
    "Result",
    "Shards",
    "TokenBatches",
    "callbacks",
    "check",
    "create_trainer",
    "find_batch_size",
    "find_num_workers",
    "fit",
    "optim",
    "register_batch_type",
]
