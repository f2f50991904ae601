"""Stopping by vote, so that a run can follow several things at once."""

import enum
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from fulmen._support import config, lightning
from fulmen.callbacks._shared.timing import epoch_is_whole
from fulmen.engine.engine import require_engine
from fulmen.engine.recording.monitor import is_gain, parse_mode, require_logged, require_mode, scalar_metrics
from fulmen.engine.wiring.driver import is_fresh_fit, validation_counts


class Vote(enum.Enum):
    STOP = enum.auto()
    DONT_STOP = enum.auto()
    NO_DECISION = enum.auto()


class Listener:
    """Hears the metrics after each validation (each epoch, if there is none), on every rank, and votes."""

    STOP, DONT_STOP, NO_DECISION = Vote.STOP, Vote.DONT_STOP, Vote.NO_DECISION

    def vote(self, trainer: Trainer, metrics: Mapping[str, float]) -> Vote:
        raise NotImplementedError

    def final_metrics(self) -> dict[str, float]:
        """For the loggers' hparams, when training ends."""
        return {}

    def reset(self) -> None:
        """Called before a new run."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class MetricListener(Listener):
    """Follows one metric: DONT_STOP while it has patience left, and then STOP. Without `patience` it has no say.

    Args:
        path: Of its best checkpoint. Default: `best-<monitor>.ckpt` in the Trainer's root or the run's folder.
    """

    def __init__(
        self, monitor: str, mode: str | None = None, patience: int | None = None, *, path: str | Path | None = None
    ) -> None:
        self.monitor = monitor
        self.mode = parse_mode(mode, "MetricListener.mode")
        self.patience = config.optional_count(patience, "MetricListener.patience", minimum=0)
        self.path = path
        self.reset()

    def reset(self) -> None:
        self.best_score: float | None = None
        self.best_path: Path | None = None
        self._checks_without_gain = 0

    def vote(self, trainer: Trainer, metrics: Mapping[str, float]) -> Vote:
        require_logged(metrics, self.monitor, "MetricListener")
        score, mode = metrics[self.monitor], require_mode(trainer.lightning_module, self.monitor, self.mode)
        if is_gain(score, self.best_score, mode):
            name = f"best-{re.sub(r'[^A-Za-z0-9_-]', '_', self.monitor)}.ckpt"
            self.best_score, self._checks_without_gain = score, 0
            self.best_path = Path(self.path or Path(trainer.default_root_dir, name))
            if not lightning.is_fast_dev_run(trainer):
                trainer.save_checkpoint(self.best_path, weights_only=True)
        else:
            self._checks_without_gain += 1
        if self.patience is None:
            return self.NO_DECISION
        return self.STOP if self._checks_without_gain >= max(1, self.patience) else self.DONT_STOP

    def final_metrics(self) -> dict[str, float]:
        return {} if self.best_score is None else {f"best_{self.monitor}": self.best_score}

    def state_dict(self) -> dict[str, Any]:
        path = self.best_path and str(self.best_path)
        return {"monitor": self.monitor, "score": self.best_score, "path": path, "waited": self._checks_without_gain}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["monitor"] == self.monitor:
            self.best_score, self._checks_without_gain = state["score"], state["waited"]
            self.best_path = state["path"] and Path(state["path"])


class Listeners(Callback):
    """Stops the run, on all ranks together, when one listener says STOP and none says DONT_STOP."""

    def __init__(self, listeners: Sequence[Listener]) -> None:
        self.listeners = [listeners] if isinstance(listeners, Listener) else list(listeners)
        for listener in self.listeners:
            if not isinstance(listener, Listener):
                raise ValueError(f"Listeners: expected Listener objects, got {listener!r}.")

    @property
    def state_key(self) -> str:
        names = [f"{type(one).__name__}({getattr(one, 'monitor', '')})" for one in self.listeners]
        return f"Listeners[{', '.join(names)}]"

    def state_dict(self) -> dict[str, Any]:
        return {"listeners": [listener.state_dict() for listener in self.listeners]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for listener, saved in zip(self.listeners, state["listeners"], strict=True):
            listener.load_state_dict(saved)

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        require_engine(module)
        for listener in self.listeners if is_fresh_fit(trainer, stage) else ():
            listener.reset()

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        for listener in self.listeners:
            if isinstance(listener, MetricListener):
                require_mode(module, listener.monitor, listener.mode)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if validation_counts(trainer, module):
            self._hold_vote(trainer, module)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        if not trainer.enable_validation and epoch_is_whole(module):
            self._hold_vote(trainer, module)

    def _hold_vote(self, trainer: Trainer, module: LightningModule) -> None:
        ranks = require_engine(module).ranks
        metrics = ranks.all_gather(scalar_metrics(trainer))[0]  # All hear the same, so all save or none does.
        mine = [listener.vote(trainer, dict(metrics)) for listener in self.listeners]
        for listener, vote in zip(self.listeners, mine, strict=True):
            if not isinstance(vote, Vote):
                raise ValueError(f"{type(listener).__name__}.vote: return self.STOP, DONT_STOP or NO_DECISION.")
        votes = {vote for theirs in ranks.exchange(mine) for vote in theirs}
        trainer.should_stop |= Vote.STOP in votes and Vote.DONT_STOP not in votes

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        final = {name: value for listener in self.listeners for name, value in listener.final_metrics().items()}
        for logger in trainer.loggers if final else ():
            logger.log_hyperparams(final)
