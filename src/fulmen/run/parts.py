"""Pairs a run's Trainer with its folder, and opens the one for the other."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from lightning.pytorch import LightningModule, Trainer

from fulmen._support import lightning
from fulmen.checkpoint.folder import Found
from fulmen.module import Module
from fulmen.run.folder import RunFolder
from fulmen.run.recipe import recipe_of
from fulmen.run_folder.storage import Storage


class RunParts(NamedTuple):
    """Holds what `build_run` makes: a plain Trainer, and the folder that its callbacks and loggers write to."""

    trainer: Trainer
    folder: RunFolder

    @contextlib.contextmanager
    def opened(self, module: LightningModule, train: object, val: object) -> Iterator[Found | None]:
        """Open the folder for a fit of this module, set the Trainer to resume, and yield the newest checkpoint."""
        trainer, folder, options = self.trainer, self.folder, self.folder.requested
        if isinstance(module, Module) and options.mirror and (shown := Storage(options.mirror).shown) != options.mirror:
            module._record_hparams({}, {options.mirror: shown})  # The URL's credentials may be among the hparams.
        recipe = None if options.on_change == "warn" else recipe_of(module, trainer, train, val, options)
        is_rooted_in_folder = Path(trainer.default_root_dir) == folder.path  # Unless the user gave another root.
        with contextlib.ExitStack() as stack:
            found = [stack.enter_context(folder.open(recipe, is_writer=trainer.is_global_zero))]
            if is_rooted_in_folder:  # The recipe needs the Trainer, so that was built before a sibling was chosen.
                lightning.move_trainer(trainer, folder.path)
            trainer.ckpt_path = folder.start
            yield found.pop()  # As in `RunFolder.open`, no variable may keep the file mapped.
