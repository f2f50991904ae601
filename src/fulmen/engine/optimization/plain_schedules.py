"""This file steps a plain LightningModule's schedulers when Lightning's own loop would."""

from collections.abc import Callable

from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch.optim.lr_scheduler import OneCycleLR

from fulmen._support import lightning, messages
from fulmen._support.monitor import require_logged
from fulmen.engine.logging.monitor import MonitorTracker
from fulmen.engine.optimization.lr_schedules import LRSchedules
from fulmen.engine.optimization.optimizer import ManagedOptimizer


class PlainSchedules(LRSchedules):
    """`PlainSchedules` counts `frequency` in an epoch's batches or in epochs, and gives a plateau the latest value.

    Under manual optimization it steps nothing.
    """

    def after_step(self, managed: ManagedOptimizer, *, is_idle: bool = False) -> None:
        """Do nothing, since a scheduler follows the windows, whether or not its optimizer has stepped."""

    def after_update(self, batches_done: int) -> None:
        for config in self._due("step", batches_done, plateaus=False):
            self._step(config, None)

    def after_epoch(self, epochs_completed: int) -> None:
        for config in self._due("epoch", epochs_completed, plateaus=False):
            self._step(config, None)

    def report_after_window(self, monitors: MonitorTracker, batches_done: int) -> None:
        for config in self._due("step", batches_done, plateaus=True):
            self._report(config, monitors)

    def report_to_plateaus(self, monitors: MonitorTracker, is_ready: Callable[[str], bool]) -> None:
        if monitors.trainer.training and monitors.epoch_is_whole:
            for config in self._due("epoch", monitors.trainer.current_epoch + 1, plateaus=True):
                self._report(config, monitors)

    def _due(self, interval: str, count: int, *, plateaus: bool) -> list[LRSchedulerConfig]:
        if not self.module.automatic_optimization:
            return []
        alike = [one for one in self.configs() if (one.interval, one.reduce_on_plateau) == (interval, plateaus)]
        return [config for config in alike if count % config.frequency == 0]

    def _report(self, config: LRSchedulerConfig, monitors: MonitorTracker) -> None:
        """Step a plateau with the ranks' mean, so that all keep the same learning rate."""
        values, name = monitors.trainer.callback_metrics, str(config.monitor)
        if name not in values and not config.strict:
            messages.warn_once(f"ReduceLROnPlateau waits for {name!r}, which has not been logged yet.")
            return
        require_logged(values, name, "ReduceLROnPlateau")
        self._step(config, values[name].new_tensor(monitors.ranks.mean(float(values[name]))))

    def _step(self, config: LRSchedulerConfig, value: object) -> None:
        scheduler = config.scheduler
        if isinstance(scheduler, OneCycleLR) and scheduler.last_epoch >= scheduler.total_steps:
            return  # It would raise. The data has outrun its `len`, from which the schedule was worked out.
        with lightning.InHook(self.module, "lr_scheduler_step"):
            self.module.lr_scheduler_step(config.scheduler, value)
