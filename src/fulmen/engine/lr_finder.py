"""This file makes Lightning's learning-rate finder work for a Module, whose rate is in `optim`."""

import dataclasses

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LearningRateFinder

from fulmen._support import lightning
from fulmen.engine.base import ModuleBase
from fulmen.optim.spec import parse_optim


def offer_lr_attribute(trainer: Trainer, module: ModuleBase) -> None:
    """Give the module an `lr` attribute if a finder will run, which refuses a module with nowhere to write to."""
    if _finders(trainer) and not hasattr(module, "lr"):
        vars(module)["lr"] = None


def adopt_found_lr(trainer: Trainer, module: ModuleBase) -> None:
    """Write the finder's result into `optim`, from which the next `fit` builds its optimizer."""
    for finder in _finders(trainer):
        entries = parse_optim(module.optim)
        if (lr := lightning.lr_to_adopt(finder)) is not None and len(entries) == 1:
            form = entries[0].optimizer
            form = dataclasses.replace(form, kwargs={**form.kwargs, "lr": lr})
            module.optim = dataclasses.replace(entries[0], optimizer=form)


def _finders(trainer: Trainer) -> list[LearningRateFinder]:
    return [callback for callback in lightning.callbacks_of(trainer) if isinstance(callback, LearningRateFinder)]
