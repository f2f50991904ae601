"""Write one forward function; get a Lightning run that is exact, fast and hard to kill."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fulmen import callbacks, optim
    from fulmen._support.batch_types import register_batch_type
    from fulmen.browsing.run import Run
    from fulmen.checking.check import check
    from fulmen.checkpoint.writer import CheckpointWriter
    from fulmen.continual.updater import ModelUpdater
    from fulmen.data.datamodule import DataModule
    from fulmen.data.mixture import Mixture
    from fulmen.data.rollouts import Rollouts
    from fulmen.data.shards import Shards
    from fulmen.data.token_batches import TokenBatches
    from fulmen.engine.global_loss.loss import GlobalLoss
    from fulmen.explaining.explain import explain
    from fulmen.module import Module
    from fulmen.run.ending import Result
    from fulmen.run.fit import fit
    from fulmen.run.trainer import create_trainer
    from fulmen.run.tuning import find_batch_size, find_num_workers
    from fulmen.run_folder.pretrained import load_pretrained

__version__ = "0.1.0"
__all__ = [
    "CheckpointWriter",
    "DataModule",
    "GlobalLoss",
    "Mixture",
    "ModelUpdater",
    "Module",
    "Result",
    "Rollouts",
    "Run",
    "Shards",
    "TokenBatches",
    "callbacks",
    "check",
    "create_trainer",
    "explain",
    "find_batch_size",
    "find_num_workers",
    "fit",
    "load_pretrained",
    "optim",
    "register_batch_type",
]

# Each name is imported at its first use, so that `Run` and the command start without torch.
_HOMES = {
    "CheckpointWriter": "checkpoint.writer",
    "DataModule": "data.datamodule",
    "GlobalLoss": "engine.global_loss.loss",
    "Mixture": "data.mixture",
    "ModelUpdater": "continual.updater",
    "Module": "module",
    "Result": "run.ending",
    "Rollouts": "data.rollouts",
    "Run": "browsing.run",
    "Shards": "data.shards",
    "TokenBatches": "data.token_batches",
    "check": "checking.check",
    "create_trainer": "run.trainer",
    "explain": "explaining.explain",
    "find_batch_size": "run.tuning",
    "find_num_workers": "run.tuning",
    "fit": "run.fit",
    "load_pretrained": "run_folder.pretrained",
    "register_batch_type": "_support.batch_types",
}

if not TYPE_CHECKING:  # A type checker would take any misspelt name for one of these.

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'fulmen' has no attribute {name!r}")
        home = importlib.import_module(f"fulmen.{_HOMES.get(name, name)}")
        return globals().setdefault(name, getattr(home, name) if name in _HOMES else home)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
