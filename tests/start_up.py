"""Work that a test process does once, which each Trainer or each rank would otherwise repeat."""

import contextlib
import functools
import gc
import importlib
import pkgutil

from lightning.fabric.utilities import registry

import fulmen

_OF_TORCH = (
    "_dynamo",
    "distributed.algorithms.ddp_comm_hooks",
    "distributed.checkpoint",
    "distributed.fsdp",
    "utils.tensorboard",
)
_OTHERS = ("boto3", "omegaconf", "pytest", "s3fs", "tabulate", "wcwidth")  # Lightning imports s3fs whenever it saves.


def import_what_runs_need():
    """Imports what a run imports at its first use, so that forked ranks find it ready."""
    for name in (*_OTHERS, *(f"torch.{name}" for name in _OF_TORCH)):
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    for found in pkgutil.walk_packages(fulmen.__path__, "fulmen."):
        if not found.name.endswith("__main__"):
            importlib.import_module(found.name)


def remember_entry_points():
    """Lightning reads the metadata of every installed package for each Trainer, which takes as long as a small fit."""
    registry.entry_points = functools.cache(registry.entry_points)


def freeze_imports():
    """The garbage collector skips all that exists now. A full collection would walk about a million objects."""
    gc.collect()
    gc.freeze()
