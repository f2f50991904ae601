"""`Listeners` stops a run by vote, so that it can follow several things at once."""

import enum
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from fulmen._support import config, lightning
from fulmen._support.monitor import BestScore, has_trained_minimum, parse_mode, require_logged, require_mode
from fulmen.engine.callback import Callback, Context


class Vote(enum.Enum):
    """`Vote` names what a listener can say about stopping."""

    STOP = enum.auto()
    DONT_STOP = enum.auto()
    NO_DECISION = enum.auto()


class Listener:
    """A listener hears the metrics after each validation (each epoch, if there is none), on every rank, and votes.

    A subclass defines `vote`. If it remembers anything, it also needs `state_dict` and `load_state_dict`.

    Example:
        class GoodEnough(fulmen.callbacks.Listener):
            def vote(self, trainer, metrics):
                return self.STOP if metrics["val_loss"] < 0.01 else self.NO_DECISION
    """

    STOP, DONT_STOP, NO_DECISION = Vote.STOP, Vote.DONT_STOP, Vote.NO_DECISION

    def vote(self, trainer: Trainer, metrics: Mapping[str, float]) -> Vote:
        """Return `self.STOP`, `self.DONT_STOP` or `self.NO_DECISION`.

        Args:
            trainer: Lightning's.
            metrics: The latest of every logged value, as rank 0 has them.
        """
        raise NotImplementedError

    def final_metrics(self) -> dict[str, float]:
        """Return values for the loggers' hparams, when training ends."""
        return {}

    def reset(self) -> None:
        """Called before a new run."""

    def state_dict(self) -> dict[str, Any]:
        """Return what a resumed run needs, as tensors and plain values."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back `state`, which `state_dict` returned."""


class MetricListener(Listener):
    """This listener follows one metric. It says DONT_STOP while it has patience left, and then STOP.

    It keeps the best value as `best_score`, and that moment's checkpoint at `best_path`.

    Args:
        monitor: A logged value.
        mode: "min" or "max". None infers it for a loss or a declared metric.
        patience: How many readings without a gain it waits. With None it has no say.
        path: Where its best checkpoint goes. Default: `best-<monitor>.ckpt` in the Trainer's root or the run's folder.

    Example:
        stopping = fulmen.callbacks.Listeners([fulmen.callbacks.MetricListener("val_loss", patience=3)])
    """

    def __init__(
        self, monitor: str, mode: str | None = None, patience: int | None = None, *, path: str | Path | None = None
    ) -> None:
        self.monitor = monitor
        self.mode = parse_mode(mode, "MetricListener.mode")
        self.patience = config.optional_count(patience, "MetricListener.patience", minimum=0)
        self.path = path
        self.reset()

    @property
    def best_score(self) -> float | None:
        return self._best.score

    @best_score.setter
    def best_score(self, score: float | None) -> None:
        self._best.score = score

    def reset(self) -> None:
        self._best = BestScore()
        self.best_path: Path | None = None

    def vote(self, trainer: Trainer, metrics: Mapping[str, float]) -> Vote:
        require_logged(metrics, self.monitor, "MetricListener")
        score, mode = metrics[self.monitor], require_mode(trainer.lightning_module, self.monitor, self.mode)
        if self._best.update(score, mode):
            name = f"best-{re.sub(r'[^A-Za-z0-9_-]', '_', self.monitor)}.ckpt"
            self.best_path = Path(self.path or Path(trainer.default_root_dir, name))
            if not lightning.is_fast_dev_run(trainer):
                trainer.save_checkpoint(self.best_path, weights_only=True)
        if self.patience is None:
            return self.NO_DECISION
        return self.STOP if self._best.is_out_of_patience(self.patience) else self.DONT_STOP

    def final_metrics(self) -> dict[str, float]:
        return {} if self.best_score is None else {f"best_{self.monitor}": self.best_score}

    def state_dict(self) -> dict[str, Any]:
        path, waited = self.best_path and str(self.best_path), self._best.checks_without_gain
        return {"monitor": self.monitor, "score": self.best_score, "path": path, "waited": waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["monitor"] == self.monitor:
            self._best = BestScore(state["score"], state["waited"])
            self.best_path = state["path"] and Path(state["path"])


class Listeners(Callback):
    """This callback stops the run, on all ranks together, when one listener says STOP and none says DONT_STOP.

    Before `min_epochs` and `min_steps` the stop waits, and a later DONT_STOP takes it back. At the end, the listeners'
    `final_metrics` go to the loggers' hparams.

    Args:
        listeners: Each votes after every validation, or every epoch if there is none.

    Example:
        until_both_stall = Listeners([MetricListener(name, patience=3) for name in ("val_loss", "val_acc")])
    """

    def __init__(self, listeners: Sequence[Listener]) -> None:
        self.listeners = [listeners] if isinstance(listeners, Listener) else list(listeners)
        self._wants_stop = False  # It stays True only while the stop waits for the run's minimum.
        for listener in self.listeners:
            if not isinstance(listener, Listener):
                raise ValueError(f"Listeners: expected Listener objects, got {listener!r}.")

    @property
    def state_key(self) -> str:
        names = [f"{type(one).__name__}({getattr(one, 'monitor', '')})" for one in self.listeners]
        return f"Listeners[{', '.join(names)}]"

    def state_dict(self) -> dict[str, Any]:
        return {"listeners": [listener.state_dict() for listener in self.listeners], "wants_stop": self._wants_stop}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for listener, saved in zip(self.listeners, state["listeners"], strict=True):
            listener.load_state_dict(saved)
        self._wants_stop = state.get("wants_stop", False)

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        super().setup(trainer, module, stage)
        if lightning.is_fresh_fit(trainer, stage):
            self._wants_stop = False
            for listener in self.listeners:
                listener.reset()

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        for listener in self.listeners:
            if isinstance(listener, MetricListener):
                require_mode(module, listener.monitor, listener.mode)

    def on_metrics(self, context: Context, metrics: dict[str, float]) -> None:
        trainer = context.trainer
        mine = [listener.vote(trainer, dict(metrics)) for listener in self.listeners]
        for listener, vote in zip(self.listeners, mine, strict=True):
            if not isinstance(vote, Vote):
                raise ValueError(f"{type(listener).__name__}.vote: return self.STOP, DONT_STOP or NO_DECISION.")
        votes = {vote for theirs in context.all_gather(mine) for vote in theirs}
        self._wants_stop = (self._wants_stop or Vote.STOP in votes) and Vote.DONT_STOP not in votes
        self._stop_if_allowed(trainer, trainer.current_epoch)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._stop_if_allowed(trainer, trainer.current_epoch + 1)

    def _stop_if_allowed(self, trainer: Trainer, epochs_completed: int) -> None:
        if self._wants_stop and has_trained_minimum(trainer, epochs_completed):
            trainer.should_stop, self._wants_stop = True, False

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        final = {name: value for listener in self.listeners for name, value in listener.final_metrics().items()}
        if final:
            for logger in trainer.loggers:
                logger.log_hyperparams(final)
