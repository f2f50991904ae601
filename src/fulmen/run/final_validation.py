"""This file scores a run's last weights. That only decides the final weights, so a longer run goes on unchanged."""

from lightning.pytorch.callbacks import Checkpoint, EarlyStopping

from fulmen._support import lightning
from fulmen.engine.fit_loop import FitLoop
from fulmen.run.options import Options


def last_metrics(loop: FitLoop, options: Options) -> dict[str, float]:
    """Return the metrics of the last weights, after one more validation if they have had none.

    A plain module validates when Lightning would, unless one of `fit`'s own options asks for scores.
    """
    trainer, shown = loop.trainer, loop.training.shown
    if loop.training.adapter.is_plain and not (options.monitor or options.validate_every):
        return shown.of_this_epoch()
    if loop.progress.is_validated or not trainer.enable_validation or lightning.is_fast_dev_run(trainer):
        return shown.of_this_epoch()
    before = dict(trainer.callback_metrics)
    watchers = [one for one in lightning.callbacks_of(trainer) if not isinstance(one, Checkpoint | EarlyStopping)]
    with lightning.overriding(trainer, callbacks=watchers):
        loop.validate(counts=False, is_final=True)
    metrics = shown.of_this_epoch()
    trainer.callback_metrics.update(before)
    return metrics
