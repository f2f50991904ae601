"""`ReportMetrics` tells a tuner how a trial goes."""

import time
from collections.abc import Callable
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from fulmen._support import lightning
from fulmen._support.memory import peak_bytes
from fulmen._support.monitor import scalar_metrics
from fulmen.checkpoint import writer
from fulmen.checkpoint.weights import own_parameters
from fulmen.engine.callback import Callback, Context


class ReportMetrics(Callback):
    """This callback calls `report(values)` on rank 0 once per validation, or per epoch if there is none.

    A tuner may stop or copy a trial as soon as it hears, so the call waits until that moment's checkpoint is on the
    disk; `fit` always saves one. The sanity check is not reported. What `report` raises is raised on every rank.

    Args:
        report: It takes a dict of the logged values as floats. That also has `epoch` (from 1), `step`,
            `total_training_time` in seconds, `peak_memory_usage` in bytes, `trainable_params` and `total_params`.

    Example:
        reporting = fulmen.callbacks.ReportMetrics(lambda values: print(values["epoch"], values["val_loss"]))
    """

    def __init__(self, report: Callable[[dict[str, float]], Any]) -> None:
        if not callable(report):
            raise ValueError(f"ReportMetrics: expected a callable that takes a dict, got {report!r}.")
        self.report = report
        self._pending: dict[str, float] | None = None
        self._place = 0  # Among its kind, which tells its saved state from theirs.
        self._seconds = 0.0
        self._started: float | None = None

    @property
    def state_key(self) -> str:
        return f"ReportMetrics({self._place})"

    def on_save_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Save the state here. With a `state_dict`, Lightning would refuse two callbacks that it cannot tell apart."""
        checkpoint.get("callbacks", {})[self.state_key] = {"seconds": self._elapsed()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._seconds = state["seconds"]

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        super().setup(trainer, module, stage)
        self._place = [c for c in lightning.callbacks_of(trainer) if isinstance(c, ReportMetrics)].index(self)
        self._seconds = 0.0 if lightning.is_fresh_fit(trainer, stage) else self._seconds
        self._started = self._pending = None

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._started = time.monotonic()

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if lightning.is_validating_in_fit(trainer):
            self._take_note(trainer, module)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        if not trainer.enable_validation:
            self._take_note(trainer, module)

    def _take_note(self, trainer: Trainer, module: LightningModule) -> None:
        context = Context(module)
        parameters = own_parameters(context.module)
        if context.run_dir:  # Under the stock Trainer, the user's own savers decide.
            context.request_checkpoint()
        self._pending = {
            **scalar_metrics(trainer),
            "epoch": trainer.current_epoch + 1,
            "step": trainer.global_step,
            "total_training_time": self._elapsed(),
            "peak_memory_usage": max(context.all_gather(peak_bytes(module.device))),
            "trainable_params": sum(parameter.numel() for parameter in parameters if parameter.requires_grad),
            "total_params": sum(parameter.numel() for parameter in parameters),
        }

    def _elapsed(self) -> float:
        return self._seconds + (0 if self._started is None else time.monotonic() - self._started)

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, *_: object) -> None:
        """Report in this hook, which is the first that follows every checkpoint callback's."""
        if self._pending is None:
            return
        failure = None
        try:
            self._deliver(trainer)
        except Exception as error:
            failure = (RuntimeError if "<locals>" in type(error).__qualname__ else type(error), str(error))
            raise
        finally:
            failure = Context(module).all_gather(failure)[0]
        if failure:
            raise failure[0].__new__(failure[0], failure[1])

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.on_train_batch_start(trainer, module)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._seconds, self._started = self._elapsed(), None
        self.on_train_batch_start(trainer, module)

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        if isinstance(exception, SystemExit):  # A signalled run has saved, and will not validate there again.
            self._deliver(trainer)

    def _deliver(self, trainer: Trainer) -> None:
        values, self._pending = self._pending, None
        if values is not None and trainer.is_global_zero:
            writer.flush(trainer.strategy.checkpoint_io)
            self.report(values)
