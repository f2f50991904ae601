"""Scores a run's last weights. That only decides the final weights, so a longer run goes on unchanged."""

from lightning.pytorch.callbacks import Checkpoint, EarlyStopping

from fulmen._support import lightning
from fulmen.engine.training import Training


def last_metrics(training: Training) -> dict[str, float]:
    """Return the metrics of the last weights, after one more validation if they have had none."""
    trainer, position = training.trainer, training.position
    if not (position and position.awaits_validation and trainer.enable_validation) or lightning.is_fast_dev_run(
        trainer
    ):
        return training.shown.of_this_epoch()
    shown = dict(trainer.callback_metrics)
    watchers = [one for one in lightning.callbacks_of(trainer) if not isinstance(one, Checkpoint | EarlyStopping)]
    training.random_state.set_aside()
    with lightning.overriding(trainer, callbacks=watchers), lightning.overriding(training.monitors, is_final=True):
        lightning.validate_now(trainer)
    metrics = training.shown.of_this_epoch()
    trainer.callback_metrics.update(shown)
    return metrics
