"""Making the stock Trainer's checks and its learning-rate finder work although optimization is manual."""

import contextlib
import dataclasses

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LearningRateFinder

from fulmen._support import lightning
from fulmen.engine.base import ModuleBase
from fulmen.optim.spec import parse_optim


def pass_lightnings_checks(trainer: Trainer, module: ModuleBase, undo: contextlib.ExitStack) -> None:
    """Lightning refuses accumulation and clipping under manual optimization, in a check just before `setup`."""
    module.automatic_optimization = True
    undo.callback(setattr, module, "automatic_optimization", False)
    if trainer.state.fn == "fit" and not lightning.has_validation_data(trainer):
        # Or Lightning would warn of the unused step, and its tuner would ask for the data.
        undo.enter_context(lightning.overriding(module, validation_step=None))


def offer_lr_attribute(trainer: Trainer, module: ModuleBase) -> None:
    """The finder refuses a module that has no `lr` to write its result to."""
    if _finders(trainer) and not hasattr(module, "lr"):
        vars(module)["lr"] = None


def adopt_found_lr(trainer: Trainer, module: ModuleBase) -> None:
    """The next `fit` builds its optimizer from `optim`, so that is where the finder's result belongs."""
    for finder in _finders(trainer):
        entries = parse_optim(module.optim)
        if (lr := lightning.lr_to_adopt(finder)) is not None and len(entries) == 1:
            form = entries[0].optimizer
            form = dataclasses.replace(form, kwargs={**form.kwargs, "lr": lr})
            module.optim = dataclasses.replace(entries[0], optimizer=form)


def _finders(trainer: Trainer) -> list[LearningRateFinder]:
    return [callback for callback in lightning.callbacks_of(trainer) if isinstance(callback, LearningRateFinder)]
