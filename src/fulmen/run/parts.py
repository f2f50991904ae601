"""This file joins a run's Trainer and its folder for one fit."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from lightning.pytorch import LightningModule, Trainer

from fulmen._support import files, lightning
from fulmen.module import Module
from fulmen.run import first_rank
from fulmen.run.folder import RunFolder, Search
from fulmen.run_folder.storage import Storage


class RunParts(NamedTuple):
    """`RunParts` holds what `build_run` makes: a plain Trainer, and the folder its callbacks and loggers write to."""

    trainer: Trainer
    folder: RunFolder

    @contextlib.contextmanager
    def opened(self, module: LightningModule) -> Iterator[None]:
        """Open the folder for a fit of this module, and set the Trainer to resume from it."""
        trainer, folder, options = self.trainer, self.folder, self.folder.requested
        if isinstance(module, Module) and options.mirror and (shown := Storage(options.mirror).shown) != options.mirror:
            module._record_hparams({}, {options.mirror: shown})  # The URL's credentials may be among the hparams.
        is_rooted_in_folder = Path(trainer.default_root_dir) == folder.path  # Unless the user gave another root.
        first_rank.join_early(trainer, module)
        with folder.open(is_writer=trainer.is_global_zero, by_first_rank=self._search_on_first_rank):
            if is_rooted_in_folder:  # The recipe needs the Trainer, so that was built before a sibling was chosen.
                lightning.move_trainer(trainer, folder.path)
            trainer.ckpt_path = folder.start
            folder.trackers.join(trainer.loggers, folder.record)
            yield

    def _search_on_first_rank(self, search: Search) -> list[str]:
        """Have rank 0 search, and wait until a network mount shows this node what it has found or fetched."""
        trainer, folder = self
        damaged = first_rank.finds_damaged(trainer, search)
        path, start = first_rank.does(trainer, lambda: (folder.path, folder.start))
        if start and path == folder.path and not trainer.is_global_zero:
            files.appears(start)
        return damaged
