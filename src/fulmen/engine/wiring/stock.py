"""Making the stock Trainer, its finder and its checkpoints work although optimization is manual."""

import dataclasses
import time
import warnings
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import LearningRateFinder, ModelCheckpoint

from fulmen._support import lightning
from fulmen.engine.engine import engine_of
from fulmen.optim.spec import parse_optim


def start_posing(trainer: Trainer, module: LightningModule) -> None:
    """Lightning refuses accumulation and clipping under manual optimization, in a check before `stop_posing`."""
    module.automatic_optimization = True
    if trainer.state.fn == "fit" and not lightning.has_validation_data(trainer):
        vars(module)["validation_step"] = None  # Or Lightning would warn of it, and its tuner ask for the data.


def stop_posing(module: LightningModule) -> None:
    module.automatic_optimization = False


def show_validation_step(module: LightningModule) -> None:
    if vars(module).get("validation_step", ...) is None:
        del vars(module)["validation_step"]


def offer_rate_attribute(trainer: Trainer, module: LightningModule) -> None:
    """The finder refuses a module that has no `lr` to write its result to."""
    if _finders(trainer) and not hasattr(module, "lr"):
        vars(module)["lr"] = None


def adopt_found_rate(trainer: Trainer, module: Any) -> None:
    """The next `fit` builds its optimizer from `optim`, so that is where the finder's result belongs."""
    for finder in _finders(trainer):
        entries = parse_optim(module.optim)
        if (rate := lightning.rate_to_adopt(finder)) is not None and len(entries) == 1:
            form = entries[0].optimizer
            form = dataclasses.replace(form, kwargs={**form.kwargs, "lr": rate})
            module.optim = dataclasses.replace(entries[0], optimizer=form)


def _finders(trainer: Trainer) -> list[LearningRateFinder]:
    return [callback for callback in lightning.callbacks_of(trainer) if isinstance(callback, LearningRateFinder)]


def saves_within_epochs(callback: Callback) -> bool:
    return isinstance(callback, ModelCheckpoint) and lightning.checkpoint_triggers(callback) != (0, None)


class StepCheckpoints(Callback):
    """Stands just before `ModelCheckpoint`s that save by steps or by time, and mends three things.

    Under manual optimization they never save by time, and warn that the file has the weights after the
    step, as it should. They also need the training loss between logging steps.
    """

    def __init__(self) -> None:
        self._last_saves: dict[int, float] = {}
        self._filter: Any = None

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._last_saves = {id(callback): time.monotonic() for callback in trainer.checkpoint_callbacks}
        if engine_of(module):
            warnings.filterwarnings("ignore", message="Using ModelCheckpoint with manual optimization")
            self._filter = warnings.filters[0]

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        if not ((engine := engine_of(module)) and engine.training) or engine.training.batches_pending:
            return
        for callback in filter(saves_within_epochs, trainer.checkpoint_callbacks):
            assert isinstance(callback, ModelCheckpoint)
            steps, seconds = lightning.checkpoint_triggers(callback)
            elapsed = time.monotonic() - self._last_saves[id(callback)]
            is_time = seconds is not None and engine.ranks.exchange(elapsed >= seconds)[0]
            if is_time or (steps and trainer.global_step % steps == 0):
                engine.training.log.show_epoch_so_far()
            if is_time:
                lightning.save_with(callback, trainer)
                self._last_saves[id(callback)] = time.monotonic()

    def teardown(self, *_: Any, **__: Any) -> None:
        if self._filter in warnings.filters:
            warnings.filters.remove(self._filter)  # type: ignore[attr-defined]
        self._filter = None

    def on_exception(self, *_: Any) -> None:
        self.teardown()
